"""The `mlx` backend. This module imports no engine: that waits until a model loads."""

import json
import platform
from contextlib import suppress
from functools import partial
from typing import Literal

from gateway import Backend, Fit, ModelSettings, Runner, SettingError, hookimpl
from gateway_common.extras import missing_extra
from gateway_common.inspection import inspect_checkpoint
from gateway_common.sizing import EngineOptions
from gateway_common.sources import CONFIG, checkpoint_folder, is_gguf, is_url


class Options(EngineOptions):
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    threads: None = None
    pooling: None = None


@hookimpl
def gateway_backend() -> Backend:
    missing = partial(missing_extra, "mlx", "mlx_lm")
    return Backend("mlx", Options, _load, _fit, missing, _devices, inspect_checkpoint, _fetch)


def _fetch(settings: ModelSettings, options: Options) -> object:
    from gateway_mlx.loading import fetch_checkpoint

    return fetch_checkpoint(settings, options)


def _fit(settings: ModelSettings) -> Fit:
    if (platform.system(), platform.machine()) != ("Darwin", "arm64"):
        return Fit(0, "it is chosen only on Apple silicon")
    if not (is_url(settings) or is_gguf(settings)):
        with suppress(OSError, ValueError):  # Another backend will say what is wrong with it.
            config = json.loads((checkpoint_folder(settings) / CONFIG).read_bytes())
            if "quantization" in config or settings.source.startswith("mlx-community/"):
                return Fit(3, "the checkpoint is MLX's, and this is Apple silicon")
    return Fit(0, "it is chosen only for a checkpoint of MLX's")


def _devices() -> str:
    import mlx.core as mx
    import mlx_lm

    return f"mlx-lm {mlx_lm.__version__}: {'Metal' if mx.metal.is_available() else 'the CPU'}"


def _load(settings: ModelSettings, options: Options) -> Runner:
    if is_url(settings) or is_gguf(settings):
        raise SettingError(
            ("source",), "the mlx backend serves a checkpoint, from a folder or the hub."
        )
    from gateway_mlx.loading import load_runner

    return load_runner(settings, options, options.dtype)

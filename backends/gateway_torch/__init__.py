"""The `torch` backend. This module imports no engine: that waits until a model loads."""

import shutil
from functools import partial

from gateway import Backend, Fit, Generator, ModelSettings, Runner, SettingError, hookimpl
from gateway_common.cores import usable_cores
from gateway_common.extras import missing_extra
from gateway_common.inspection import inspect_checkpoint
from gateway_common.sources import is_gguf, is_url
from gateway_torch.options import Options

_missing = partial(missing_extra, "torch", "torch", "transformers")


@hookimpl
def gateway_backend() -> Backend:
    return Backend("torch", Options, _load, _fit, _missing, _devices, inspect_checkpoint, _fetch)


def _fit(settings: ModelSettings) -> Fit:
    if is_url(settings) or is_gguf(settings):
        return Fit(0, "it serves a checkpoint, from a folder or the hub")
    if _has_cuda():
        return Fit(3, "there is a CUDA GPU")
    return Fit(1, "it runs any model of transformers")


def _has_cuda() -> bool:
    # Importing torch takes seconds and memory, so it is asked only where there is a driver.
    if not shutil.which("nvidia-smi"):
        return False
    if _missing():
        return True
    import torch

    return torch.cuda.is_available()


def _devices() -> str:
    import torch
    import transformers

    gpus = list(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    gpus += ["mps"] if torch.backends.mps.is_available() else []
    why_not = "no GPU was found" if torch.version.cuda else "this build has no CUDA"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return f"{versions}: {usable_cores()} CPU cores; {', '.join(gpus) or why_not}"


def _fetch(settings: ModelSettings, options: Options) -> None:
    from gateway_torch.loading import fetch_model

    fetch_model(settings, options)


def _load(settings: ModelSettings, options: Options) -> Runner | Generator:
    if not (fit := _fit(settings)).rank:
        raise SettingError(("source",), f"the torch backend cannot load this: {fit.reason}.")
    from gateway_torch.loading import load_model

    return load_model(settings, options)

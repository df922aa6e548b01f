"""The `tensorrt_llm` backend. This module imports no engine: that waits until a model loads."""

import shutil
import subprocess

from gateway import Backend, Generator, ModelSettings, SettingError, hookimpl
from gateway_common.extras import missing_extra
from gateway_common.sources import is_gguf, is_url
from gateway_tensorrt_llm.options import Options


@hookimpl
def gateway_backend() -> Backend:
    return Backend("tensorrt_llm", Options, _load, missing=_missing, devices=_devices)


def _missing() -> str | None:
    gpu = None if _count_gpus() else "it needs an NVIDIA GPU, and nvidia-smi shows none"
    return "; and ".join(filter(None, [gpu, missing_extra("tensorrt-llm", "tensorrt_llm")])) or None


def _devices() -> str:
    import tensorrt_llm

    return f"tensorrt-llm {getattr(tensorrt_llm, '__version__', '')}: {_count_gpus()} GPUs"


def _count_gpus() -> int:
    """Without the library, which fails to import where there is no driver."""
    if not (command := shutil.which("nvidia-smi")):
        return 0
    listed = subprocess.run([command, "-L"], capture_output=True, text=True, check=False).stdout
    return sum(line.startswith("GPU ") for line in listed.splitlines())


def _load(settings: ModelSettings, options: Options) -> Generator:
    if is_url(settings) or is_gguf(settings):
        raise SettingError(
            ("source",), "TensorRT-LLM serves a checkpoint, from a folder or the hub."
        )
    if settings.deterministic:
        raise SettingError(("deterministic",), "TensorRT-LLM forms its own batches.")
    if (needed := options.tensor_parallel_size * options.pipeline_parallel_size) > _count_gpus():
        problem = f"the parallel sizes need {needed} GPUs, and there are {_count_gpus()}."
        raise SettingError(("options",), problem)
    from gateway_tensorrt_llm.loading import load_generator

    return load_generator(settings, options)

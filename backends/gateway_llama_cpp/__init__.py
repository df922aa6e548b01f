"""The `llama_cpp` backend. This module imports no engine: that waits until a model loads."""

from functools import partial

from gateway import Backend, Fit, ModelSettings, Runner, hookimpl
from gateway_llama_cpp.convert.checkpoint import Architecture, UnconvertibleError
from gateway_llama_cpp.options import Options
from gateway_local.extras import missing_extra
from gateway_local.sources import checkpoint_folder, is_gguf, is_url


@hookimpl
def gateway_backend() -> Backend:
    missing = partial(missing_extra, "llama-cpp", "llama_cpp", "gguf")
    return Backend("llama_cpp", Options, _load, _fit, missing)


def _fit(settings: ModelSettings) -> Fit:
    if is_url(settings):
        return Fit(0, "it serves no URL")
    if is_gguf(settings):
        return Fit(3, "the source is a GGUF file")
    try:
        Architecture.read(checkpoint_folder(settings))
    except UnconvertibleError as error:
        return Fit(0, f"it cannot convert a checkpoint with {error.what}")
    return Fit(2, "the checkpoint converts to GGUF, which is the fastest on a CPU or a Mac")


def _load(settings: ModelSettings, options: Options) -> Runner:
    from gateway_llama_cpp.runner import LlamaRunner
    from gateway_llama_cpp.source import find_gguf

    return LlamaRunner(find_gguf(settings, options), settings.context_length, options)

"""The `llama_cpp` backend. This module imports no engine: that waits until a model loads."""

from gateway import Backend, ModelSettings, Runner, StartupError, hookimpl
from gateway_llama_cpp.options import Options


@hookimpl
def gateway_backend() -> Backend:
    return Backend("llama_cpp", Options, _load, suits=lambda source: "://" not in source)


def _load(settings: ModelSettings, options: Options) -> Runner:
    try:
        from gateway_llama_cpp.runner import LlamaRunner
        from gateway_llama_cpp.source import find_gguf
    except ImportError as error:
        raise StartupError(
            f"the llama_cpp backend needs the `llama-cpp` extra ({error}). "
            "In the project's folder, run: pip install '.[llama-cpp]'"
        ) from error
    return LlamaRunner(find_gguf(settings, options), settings.context_length, options)

"""The `llama_cpp` backend. This module imports no engine: that waits until a model loads."""

from functools import partial

from gateway import Backend, Fit, Generator, ModelSettings, Runner, hookimpl
from gateway_common.extras import missing_extra
from gateway_common.recipe import Recipe, find_recipe
from gateway_common.sources import checkpoint_folder, is_gguf, is_url
from gateway_llama_cpp.convert.checkpoint import Architecture, UnconvertibleError
from gateway_llama_cpp.options import Options


@hookimpl
def gateway_backend() -> Backend:
    missing = partial(missing_extra, "llama-cpp", "llama_cpp", "gguf")
    return Backend("llama_cpp", Options, _load, _fit, missing, _devices)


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


def _devices() -> str:
    from gateway_llama_cpp.native import describe_build

    return describe_build()


def _load(settings: ModelSettings, options: Options) -> Runner | Generator:
    from gateway_llama_cpp.embedder import LlamaEmbedder, is_for_embedding
    from gateway_llama_cpp.runner import LlamaRunner
    from gateway_llama_cpp.source import open_model

    recipe = None if is_gguf(settings) else find_recipe(settings, options.pooling)
    model = open_model(settings, options)
    try:
        if recipe or options.pooling or is_for_embedding(model):
            return LlamaEmbedder(model, settings, options, recipe or Recipe(options.pooling))
        return LlamaRunner(model, settings.context_length, options)
    except BaseException:
        model.close()
        raise

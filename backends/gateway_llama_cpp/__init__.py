"""The `llama_cpp` backend. This module imports no engine: that waits until a model loads."""

from fnmatch import fnmatch
from functools import partial
from typing import Any

from gateway import (
    Backend,
    Fit,
    Generator,
    ModelInfo,
    ModelSettings,
    Runner,
    SettingError,
    StartupError,
    hookimpl,
)
from gateway_common.extras import missing_extra
from gateway_common.inspection import inspect_checkpoint
from gateway_common.pooling import PoolingConfig, find_pooling_config
from gateway_common.sampling import publishers_sampling
from gateway_common.sources import checkpoint_folder, is_gguf, is_url, weight_files
from gateway_llama_cpp.convert.checkpoint import WEIGHTS, Architecture, UnconvertibleError
from gateway_llama_cpp.convert.inventory import check_convertible
from gateway_llama_cpp.options import Options

_missing = partial(missing_extra, "llama-cpp", "llama_cpp", "gguf")


@hookimpl
def gateway_backend() -> Backend:
    return Backend("llama_cpp", Options, _load, _fit, _missing, _devices, _inspect, _fetch)


def _inspect(settings: ModelSettings) -> ModelInfo | None:
    if is_url(settings):
        return None
    if (info := inspect_checkpoint(settings)) or _missing():
        return info
    from gateway_llama_cpp.inspection import inspect_gguf

    return inspect_gguf(settings)


def _fetch(settings: ModelSettings, options: Options) -> object:
    from gateway_llama_cpp.source import find_gguf

    return find_gguf(settings, options)


def _fit(settings: ModelSettings) -> Fit:
    if is_url(settings):
        return Fit(0, "it serves no URL")
    if is_gguf(settings):
        return Fit(3, "the source is a GGUF file")
    try:
        Architecture.read(checkpoint_folder(settings))
        weights = weight_files(settings)
        if weights and not any(fnmatch(name, WEIGHTS) for name in weights):
            return Fit(0, f"it cannot convert a checkpoint without {WEIGHTS}")
        pooling: Any = settings.options.get("pooling")
        check_convertible(settings, pooling)
    except UnconvertibleError as error:
        return Fit(0, f"it cannot convert a checkpoint with {error.what}")
    return Fit(2, "the checkpoint converts to GGUF, which is the fastest on a CPU or a Mac")


def _devices() -> str:
    from gateway_llama_cpp.native import describe_build

    return describe_build()


def _load(settings: ModelSettings, options: Options) -> Runner | Generator:
    from gateway_llama_cpp.architecture import read_sampling
    from gateway_llama_cpp.embedder import LlamaEmbedder
    from gateway_llama_cpp.native import logger
    from gateway_llama_cpp.runner import LlamaRunner
    from gateway_llama_cpp.source import open_model
    from gateway_llama_cpp.vision import MtmdVision

    is_ready = is_gguf(settings)
    recipe = None if is_ready else find_pooling_config(settings, options.pooling)
    model = open_model(settings, options)
    try:
        if is_ready and not options.pooling and model.header.reranks:
            recipe = PoolingConfig(reranks=True)
        if recipe or options.pooling or model.header.embeds:
            if options.adapter:
                raise SettingError(("options", "adapter"), "an embedding model takes none.")
            recipe = recipe or PoolingConfig((options.pooling,) if options.pooling else ())
            return LlamaEmbedder(model, settings, options, recipe)
        vision = None
        if model.mmproj:
            try:
                vision = MtmdVision(
                    model, model.mmproj, options.batch_tokens_on(gpu=model.is_on_gpu)
                )
            except StartupError as error:
                if options.mmproj or not is_ready:
                    raise
                logger.warning("The model takes only text: %s", error)  # Nobody asked for the file.
        runner = LlamaRunner(model, settings, options, vision)
        runner.sampling_defaults = (
            read_sampling(model.handle)
            if is_ready
            else publishers_sampling(checkpoint_folder(settings))
        )
        return runner
    except BaseException:
        model.close()
        raise

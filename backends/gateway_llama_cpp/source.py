"""From a model's `source` to a GGUF file on this machine."""

from functools import partial
from pathlib import Path

from gateway import ModelSettings, SettingError, StartupError
from gateway_common import hub
from gateway_common.footprint import Footprint
from gateway_common.pooling import find_pooling_config
from gateway_common.sources import checkpoint_folder, is_gguf, local_path
from gateway_llama_cpp.convert import store
from gateway_llama_cpp.convert.checkpoint import (
    ADDED_TOKENS,
    SMALL_FILES,
    VISION_FILES,
    WEIGHTS,
    Architecture,
)
from gateway_llama_cpp.convert.inventory import check_convertible
from gateway_llama_cpp.header import Header
from gateway_llama_cpp.layer_sizes import VALUE_BYTES
from gateway_llama_cpp.model import LoadedModel
from gateway_llama_cpp.offloading import gpu_room
from gateway_llama_cpp.options import Options, Quantization
from gateway_llama_cpp.ready_made import find_ready_made, other_quantizations

WEIGHT_BYTES = {"f32": 4, "f16": 2, "q8_0": 34 / 32, "q4": 0.6}


def open_model(settings: ModelSettings, options: Options) -> LoadedModel:
    """A conversion that has been damaged is made again. A user's own file is never touched."""
    path = find_gguf(settings, options)
    try:
        return LoadedModel(path, settings, options)
    except StartupError:
        if is_gguf(settings) or not store.discard_if_damaged(path):
            raise
    return LoadedModel(find_gguf(settings, options), settings, options)


def find_gguf(settings: ModelSettings, options: Options) -> Path:
    source, local = settings.source, local_path(settings)
    if is_gguf(settings):
        if options.quantization:
            raise SettingError(("options", "quantization"), "a GGUF file is used as it is.")

        def require_room(size: int) -> None:
            smaller = partial(other_quantizations, settings)
            Footprint(size).require_room(settings, options, smaller, gpu_room(options))

        return find_ready_made(
            settings, lambda path: Header.of(path).is_a_model, require_room, mtp=options.mtp
        )

    folder = checkpoint_folder(settings)
    architecture = check_convertible(settings, options.pooling)
    quantization = options.quantization or store.default_quantization(architecture)
    _require_room(settings, options, architecture, quantization)
    small = (*SMALL_FILES, *(VISION_FILES if architecture.has_vision else ()))
    # The first release wrote cross-encoders in a form that does not load, under the plain name.
    name = (
        folder.name if local.is_dir() else source.rpartition("/")[2]
    ) + "-rank" * architecture.reranks

    def snapshot_path() -> Path:
        # A snapshot converted offline, with a file missing, is converted again once it is whole.
        present = [each for each in small if (folder / each).exists()]
        return store.path_for(name, (source, folder.name, present), quantization)

    if local.is_dir():
        files = sorted(file for pattern in (*small, WEIGHTS) for file in folder.glob(pattern))
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        path = store.path_for(name, (str(folder), stamps), quantization)
    else:
        path = snapshot_path()
    store.discard_if_wrong(folder, architecture, path)
    if not (local.is_dir() or path.exists()):
        # The weights come last, so that a snapshot which has them lacks nothing else.
        wanted = [*small, ADDED_TOKENS], [WEIGHTS]
        for patterns in () if store.can_requantize(path, architecture) else wanted:
            hub.fetch_files(source, patterns, commit=folder.name)
        path = snapshot_path()
        store.discard_if_wrong(folder, architecture, path)
    return store.convert_once(folder, architecture, quantization, path)


def _require_room(
    settings: ModelSettings, options: Options, model: Architecture, quantization: Quantization
) -> None:
    """From the config alone, so before the download and the conversion."""
    generates = not find_pooling_config(settings, options.pooling)
    values = 2 * model.layers * model.kv_heads * model.head_width if generates else 0
    per_token = values * VALUE_BYTES[options.kv_cache_type or "f16"]
    weights = {name: model.parameters * size for name, size in WEIGHT_BYTES.items()}
    smaller = {f"--quantization {name}": size for name, size in weights.items()}
    footprint = Footprint(weights[quantization], lambda tokens: tokens * per_token, model.context)
    footprint.require_room(settings, options, smaller.copy, gpu_room(options))

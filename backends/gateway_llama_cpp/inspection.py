"""What a GGUF's header says of its model: what it can do, its memory, and why it does not load."""

import re
from functools import lru_cache
from pathlib import Path

from gateway import Ability, ModelInfo, ModelSettings
from gateway_common.fingerprints import stamps
from gateway_common.footprint import Footprint
from gateway_common.gguf_names import MMPROJ
from gateway_llama_cpp.companions import beside
from gateway_llama_cpp.header import Header
from gateway_llama_cpp.layer_sizes import layers_of
from gateway_llama_cpp.options import Options
from gateway_llama_cpp.ready_made import find_on_disk


def inspect_gguf(settings: ModelSettings) -> ModelInfo | None:
    path = find_on_disk(settings, lambda it: Header.of(it).is_a_model)
    if not path:
        return None
    sees = bool(settings.options.get("mmproj") or beside(path, MMPROJ))
    return _inspect(path, repr(stamps([path])), sees, bool(settings.options.get("pooling")))


@lru_cache(1024)
def _inspect(path: Path, _stamps: str, sees: bool, pools: bool) -> ModelInfo | None:
    header = Header.of(path)
    if header.is_cut_short or not header.architecture:
        return None
    abilities: tuple[Ability, ...] = ("chat", "see") if sees else ("chat",)
    if not header.is_a_model:
        abilities = ()
    elif pools or header.embeds:
        abilities = ("rerank",) if header.reranks and not pools else ("embed",)
    return ModelInfo(abilities, header.number("context_length") or None, header.has_chat_template)


def gguf_footprint(header: Header, options: Options) -> Footprint:
    def cache(tokens: int) -> float:
        if header.embeds or options.pooling:
            return 0
        return sum(
            it.cache for it in layers_of(header, tokens, 1, 1, options.kv_cache_type or "f16")
        )

    return Footprint(sum(header.tensor_bytes.values()), cache, header.number("context_length"))


def why_unreadable(path: Path, header: Header, errors: str) -> str:
    """`errors` are llama.cpp's own words."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        return "it is only Git LFS's pointer to the file. Run `git lfs pull` in its folder."
    if not start.startswith(b"GGUF"):
        return "it is not a GGUF file. If it was downloaded, that failed: fetch it again."
    if header.is_cut_short or not header.architecture:
        return f"it is cut short or damaged. Download it again. llama.cpp says: {errors}"
    if not header.is_a_model:
        return "it is no whole model. It may be an adapter or an image encoder."
    if re.search(
        "unknown (model architecture|pre-tokenizer)|wrong number of tensors|key not found", errors
    ):
        return (
            f"this release of llama.cpp does not know this form of '{header.architecture}'. "
            "Some of Ollama's files are only for its own engine: try a GGUF from the hub. "
            f"llama.cpp says: {errors}"
        )
    return errors

"""What a checkpoint's config says of it, before its weights are fetched or read."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from gateway import Ability, ModelInfo, ModelSettings
from gateway_common.footprint import Footprint
from gateway_common.pooling import is_cross_encoder, is_encoder
from gateway_common.sources import (
    CONFIG,
    MODULES,
    folder_on_disk,
    read_json,
    weight_files,
)

OWN_WEIGHTS = re.compile(r"(?:model|pytorch_model)(?:-\d+(-of-\d+))?\.(safetensors|bin)")
# These keep a recurrent state, a window or a compressed cache in layers that cannot be told apart.
OTHER_CACHES = (
    "kv_lora_rank",
    "mamba_d_state",
    "ssm_state_size",
    "state_size",
    "full_attention_interval",
    "sliding_window",
)


def inspect_checkpoint(settings: ModelSettings) -> ModelInfo | None:
    folder = folder_on_disk(settings)
    if not folder or not (folder / CONFIG).is_file():
        return None
    config = read_json(folder / CONFIG)
    if settings.options.get("pooling"):
        return ModelInfo(("embed",), _longest(config))
    return ModelInfo(_abilities(config, folder), _longest(config), _has_chat_template(folder))


def _has_chat_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    is_in_config = config.is_file() and b'"chat_template"' in config.read_bytes()
    return is_in_config or any(folder.glob("chat_template.*"))


def has_whole_weights(names: list[str]) -> bool:
    """A download that was cut off has only some of the shards."""
    counts = Counter(found.groups() for found in map(OWN_WEIGHTS.fullmatch, names) if found)
    return any(
        count >= int((shards or "1").rpartition("-")[2]) for (shards, _), count in counts.items()
    )


def _abilities(config: dict[str, Any], folder: Path) -> tuple[Ability, ...]:
    [name, *_] = config.get("architectures") or [""]
    if config.get("model_type") == "whisper":
        return ("hear",)
    if is_cross_encoder(config):
        return ("rerank",)
    if (folder / MODULES).exists() or (is_encoder(config) and "vocab_size" in config):
        return ("embed",)
    generates = name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    if config.get("is_encoder_decoder") or not (
        generates or "AutoModelForCausalLM" in config.get("auto_map", ())
    ):
        return ()
    return ("chat", "see") if "vision_config" in config else ("chat",)


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    return config | (config.get("text_config") or {})


def _longest(config: dict[str, Any]) -> int | None:
    own = _text_config(config)
    longest = own.get("max_position_embeddings") or own.get("n_positions")
    return longest if isinstance(longest, int) and longest > 1 else None


def checkpoint_footprint(
    settings: ModelSettings, folder: Path, *, weight_width: float | None, cache_width: int
) -> Footprint:
    """The widths are the bytes of one value. Without one, the weights stay as they are stored."""
    config = read_json(folder / CONFIG)
    weights: float = _stored_bytes(settings, folder)
    if weight_width and not config.get("quantization_config"):
        is_half = (config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16")
        weights *= weight_width / (2 if is_half else 4)
    generates = "chat" in _abilities(config, folder)
    per_token = _cached_values(_text_config(config)) * cache_width if generates else 0
    return Footprint(weights, lambda tokens: tokens * per_token, _longest(config))


def _cached_values(config: dict[str, Any]) -> int:
    """For each token, in the layers that surely keep every token."""
    with suppress(KeyError, TypeError, ZeroDivisionError):
        if kinds := config.get("layer_types"):
            layers = kinds.count("full_attention")
        else:
            layers = 0 if any(map(config.get, OTHER_CACHES)) else config["num_hidden_layers"]
        heads = config["num_attention_heads"]
        width = config.get("head_dim") or config["hidden_size"] // heads
        return int(2 * layers * (config.get("num_key_value_heads") or heads) * width)
    return 0


def _stored_bytes(settings: ModelSettings, folder: Path) -> int:
    """Of the smallest set of weights, where earlier saves have left others."""
    from gateway_common import hub  # Its HTTP client is slow to import.

    sets = defaultdict[tuple[str, ...], int](int)
    for name in weight_files(settings) or ():
        if found := OWN_WEIGHTS.fullmatch(name):
            file = folder / name
            size = (
                file.stat().st_size
                if file.exists()
                else hub.size_of(settings.source, name, folder.name)
            )
            sets[found.groups()] += size
    return min(sets.values(), default=0)

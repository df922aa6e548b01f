"""A checkpoint's sizes, from transformers' config of its text model."""

from typing import Any

SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "scale_depth"),
)


def read_architecture(config: Any) -> dict[str, float]:
    found: dict[str, Any] = {name: getattr(config, name, None) for name in SIZES}
    found["num_key_value_heads"] = found["num_key_value_heads"] or found["num_attention_heads"]
    rope = rope_of(config)
    rope = rope.get("full_attention", rope)
    if theta := rope.get("rope_theta") or getattr(config, "rope_theta", None):
        found |= {"rope_theta": float(theta), "rope_scaling": float(rope.get("factor") or 1)}
    return {name: value for name, value in found.items() if isinstance(value, int | float)}


def rope_of(config: Any) -> dict[str, Any]:
    """transformers 4 has the second name."""
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}


def stretched_context(rope: dict[str, Any], trained: int) -> int:
    """The most that a model may be asked to read. Its config often keeps the unscaled length."""
    if rope.get("rope_type", rope.get("type")) not in ("yarn", "linear"):
        return trained
    original = rope.get("original_max_position_embeddings") or trained
    return max(int(original * (rope.get("factor") or 1)), trained)

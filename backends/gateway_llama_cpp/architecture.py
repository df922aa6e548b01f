"""A loaded GGUF's sizes, under transformers' names."""

import json

import llama_cpp as llama

from gateway_llama_cpp.native import metadata

SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
}
SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def read_architecture(model: llama.llama_model_p) -> dict[str, float]:
    family = metadata(model, "general.architecture")

    def number(key: str) -> float:
        """0 if it is absent, or differs between layers."""
        return float(metadata(model, f"{family}.{key}") or 0)

    found: dict[str, float] = {name: int(number(key)) for name, key in SIZES.items()}
    found["num_key_value_heads"] = found["num_key_value_heads"] or found["num_attention_heads"]
    if llama.llama_model_rope_type(model) != llama.LLAMA_ROPE_TYPE_NONE:
        found["rope_theta"] = number("rope.freq_base") or 10000.0
        found["rope_scaling"] = number("rope.scaling.factor") or 1.0
    if family == "minicpm":
        depth = number("residual_scale") * found["num_hidden_layers"] ** 0.5
        found["scale_depth"] = round(depth, 4) or 1.4
    return {name: value for name, value in found.items() if value}


def read_rope(model: llama.llama_model_p) -> dict[str, object]:
    """Its scaling, as a config would have it."""
    start = f"{metadata(model, 'general.architecture')}.rope.scaling"
    original = metadata(model, f"{start}.original_context_length")
    return {
        "rope_type": metadata(model, f"{start}.type"),
        "factor": float(metadata(model, f"{start}.factor") or 1),
        "original_max_position_embeddings": int(original or 0),
    }


def read_sampling(model: llama.llama_model_p) -> dict[str, float]:
    """What the file's publisher recommends."""
    found = {name: metadata(model, f"general.sampling.{key}") for name, key in SAMPLING.items()}
    return {name: json.loads(value) for name, value in found.items() if value}

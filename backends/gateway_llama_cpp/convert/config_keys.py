"""The keys of a config that the converter knows. Any other might change a result."""

import re
from typing import Any

# What transformers assumes for a key that is left out.
DECODER = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
QWEN = DECODER | {"num_key_value_heads": 32, "use_sliding_window": False, "sliding_window": 4096}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": DECODER | {"num_attention_heads": 32, "max_position_embeddings": 2048},
    "mistral": DECODER | {"num_key_value_heads": 8, "sliding_window": 4096},
    "smollm3": DECODER
    | {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}
    | {"use_sliding_window": False},
    "qwen2": QWEN,
    "qwen3": QWEN | {"head_dim": 128},
    "bert": {"hidden_act": "gelu", "layer_norm_eps": 1e-12},
}
READ = {
    *("model_type", "architectures", "vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("hidden_act", "max_position_embeddings", "rms_norm_eps", "layer_norm_eps"),
    *("rope_theta", "rope_scaling", "rope_parameters", "no_rope_layers", "no_rope_layer_interval"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
    *("tie_word_embeddings", "attention_bias", "mlp_bias", "type_vocab_size", "id2label"),
}
# These are known at one value only.
ONLY = {
    "position_embedding_type": "absolute",
    "partial_rotary_factor": 1,
    **dict.fromkeys(("is_decoder", "is_encoder_decoder", "add_cross_attention"), False),
    "pruned_heads": {},
}
# They are for training, for generation or for other programs, or transformers does not read them.
HARMLESS = {
    *("dtype", "torch_dtype", "use_bfloat16", "initializer_range", "use_cache", "return_dict"),
    *("pretraining_tp", "gradient_checkpointing", "chunk_size_feed_forward", "label2id"),
    *("num_labels", "problem_type", "finetuning_task", "task_specific_params", "torchscript"),
    *("tf_legacy_loss", "tie_encoder_decoder", "tokenizer_class", "neftune_noise_alpha"),
    *("do_sample", "temperature", "top_k", "top_p", "typical_p", "max_length", "min_length"),
    *("num_beams", "num_beam_groups", "num_return_sequences", "early_stopping"),
    *("remove_invalid_values", "return_dict_in_generate", "cache_implementation"),
    *("is_llama_config", "rope_interleaved", "use_mrope", "directionality", "name_or_path"),
    *("transformers.js_config", "sentence_transformers", "attn_implementation"),
    *("perceiver_config", "pixel_shuffle_factor", "qk_layer_norms", "use_resampler"),
}
HARMLESS_KINDS = re.compile(
    r"^(_|output_|pooler_|sbert_|unsloth)|dropout|(_token_id|_version|_penalty|_ngram_size)$"
)
ROPE_KEYS = {
    "default": {"rope_type", "type", "rope_theta"},
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


def unknown_key(config: dict[str, Any]) -> str | None:
    for key, value in config.items():
        is_idle = value is None or key in HARMLESS or HARMLESS_KINDS.search(key)
        if not (is_idle or key in READ or (key in ONLY and value == ONLY[key])):
            return key
    return None


def unknown_rope_key(rope: dict[str, Any], kind: str) -> str | None:
    known = ROPE_KEYS["default"] | ROPE_KEYS[kind]
    unknown = (key for key in rope if key not in known and rope[key] not in (None, ONLY.get(key)))
    return next(unknown, None)

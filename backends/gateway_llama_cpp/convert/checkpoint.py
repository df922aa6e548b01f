"""Reads a checkpoint's config, and decides whether it can be converted."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic.dataclasses import dataclass

from gateway import StartupError
from gateway_common.pooling import is_cross_encoder
from gateway_common.sources import CONFIG, read_json
from gateway_llama_cpp.convert.config_keys import DEFAULTS, ROPE_KEYS, unknown_key, unknown_rope_key


class Family(NamedTuple):
    name: str
    """llama.cpp's."""
    activation: str = "silu"
    pairs_neighbours: bool = False
    """transformers rotates row i of a head with row i + half. For these, llama.cpp does not."""


FAMILIES = {
    "llama": Family("llama", pairs_neighbours=True),
    "mistral": Family("llama", pairs_neighbours=True),
    "smollm3": Family("smollm3", pairs_neighbours=True),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3"),
    "bert": Family("bert", "gelu"),
}
# Their language model is one of the families, and their encoder for images converts too.
WITH_VISION = ("idefics3", "smolvlm")
AROUND_THE_TEXT = ("text_config", "vision_config", "scale_factor")
VISION_ACTIVATION = "gelu_pytorch_tanh"
PREPROCESSOR = "preprocessor_config.json"
VISION_FILES = (PREPROCESSOR, "processor_config.json", "chat_template.json")
ADDED_TOKENS = "added_tokens.json"
WEIGHTS = "model*.safetensors"
SMALL_FILES = (
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
)


class UnconvertibleError(StartupError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"only plain checkpoints of {', '.join([*FAMILIES, *WITH_VISION])} are converted for "
            "llama.cpp, and "
            f"this one has {what}. Serve a GGUF of it instead, as owner/repository:Q4_K_M or from "
            "llama.cpp's convert_hf_to_gguf.py, or set the backend to torch."
        )
        self.what = what


@dataclass(frozen=True)
class Architecture:
    family: str
    vocabulary: int
    context: int
    width: int
    feed_forward: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    norm_epsilon: float
    tied: bool
    rope_theta: float
    rope_type: str
    rope: dict[str, Any]
    biased: tuple[str, ...]
    """The names of the projections that have a bias."""
    has_vision: bool
    reranks: bool

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = read_json(folder / CONFIG)
        if config.get("quantization_config"):
            raise UnconvertibleError("quantised weights")
        if has_vision := config.get("model_type") in WITH_VISION:
            config = _text_config(config)
        if is_cross_encoder(config) and config.get("model_type") != "bert":
            raise UnconvertibleError("a reranker that is not a BERT")
        if (family := config.get("model_type")) not in FAMILIES:
            raise UnconvertibleError(f"the architecture '{family}'")
        config = DEFAULTS[family] | config
        # transformers 5 renamed `rope_scaling`, and moved `rope_theta` into it.
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        rope_type = rope.get("rope_type") or rope.get("type") or "default"
        if config["hidden_act"] != FAMILIES[family].activation:
            raise UnconvertibleError(f"the activation '{config['hidden_act']}'")
        if rope_type not in ROPE_KEYS:
            raise UnconvertibleError(f"the rotary scaling '{rope_type}'")
        if key := unknown_key(config) or unknown_rope_key(rope, rope_type):
            raise UnconvertibleError(f"the config key '{key}'")
        if family in ("smollm3", "qwen3") and config.get("attention_bias"):
            raise UnconvertibleError("biases in its attention")
        if family == "smollm3" and config.get("mlp_bias"):
            raise UnconvertibleError("biases in its MLP")
        try:
            if family == "smollm3" and not _skips_each_fourth_rotation(config):
                raise UnconvertibleError("another pattern of layers without rotary positions")
            slides = config.get("use_sliding_window") or family in ("llama", "mistral")
            slides = slides or "sliding_attention" in (config.get("layer_types") or ())
            window = slides and config.get("sliding_window")
            heads, context = config["num_attention_heads"], config["max_position_embeddings"]
            return cls(
                family=family,
                vocabulary=config["vocab_size"],
                # llama.cpp has no sliding window for these, so it is right only within one.
                context=min(context, window or context),
                width=config["hidden_size"],
                feed_forward=config["intermediate_size"],
                layers=config["num_hidden_layers"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_width=config.get("head_dim") or config["hidden_size"] // heads,
                norm_epsilon=config["layer_norm_eps" if family == "bert" else "rms_norm_eps"],
                tied=config.get("tie_word_embeddings", False),
                rope_theta=rope.get("rope_theta") or config.get("rope_theta", 10000.0),
                rope_type=rope_type,
                rope=rope,
                biased=_biased(config),
                has_vision=has_vision,
                reranks=is_cross_encoder(config),
            )
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise StartupError(f"{folder / CONFIG} is incomplete: {error!r}") from error

    @property
    def parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_width
        embeddings = self.vocabulary * (1 if self.tied else 2)
        return self.width * (self.layers * (attention + 3 * self.feed_forward) + embeddings)


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Of a model that also reads images."""
    for part in ("vision_config", "text_config"):
        if not isinstance(config.get(part), dict):
            raise UnconvertibleError(f"no {part}")
    outer = {key: value for key, value in config.items() if key not in AROUND_THE_TEXT}
    if key := unknown_key(outer):
        raise UnconvertibleError(f"the config key '{key}'")
    activation = config["vision_config"].get("hidden_act", VISION_ACTIVATION)
    if activation != VISION_ACTIVATION:
        raise UnconvertibleError(f"the activation '{activation}'")
    tying = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
    return {"model_type": "llama", **config["text_config"], **tying}


def _biased(config: dict[str, Any]) -> tuple[str, ...]:
    """Each family heeds only its own keys."""
    if (family := config["model_type"]) == "qwen2":
        return "q_proj", "k_proj", "v_proj"
    biased: tuple[str, ...] = ()
    if family == "llama" and config.get("attention_bias"):
        biased += ("q_proj", "k_proj", "v_proj", "o_proj")
    if family == "llama" and config.get("mlp_bias"):
        biased += ("gate_proj", "up_proj", "down_proj")
    return biased


def _skips_each_fourth_rotation(config: dict[str, Any]) -> bool:
    """llama.cpp has that pattern built in."""
    if not (given := config.get("no_rope_layers")):
        return bool(config.get("no_rope_layer_interval", 4) == 4)
    return all(bool(rotates) == bool(number % 4) for number, rotates in enumerate(given, 1))

"""chatllm.cpp's two configs: of a generation, and of a model."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from gateway.errors import RequestError
from gateway.model import Model
from gateway.text.tokenizer import Tokenizer


@dataclass(slots=True)
class GenerationConfig:
    max_length: int | None = None
    """Of the prompt and the reply together."""
    max_context_length: int | None = None
    """Of the prompt. A chat forgets its oldest turns to fit."""
    do_sample: bool = True
    top_k: int = 0
    top_p: float = 0.7
    temperature: float = 0.95
    num_threads: int = 0
    """0, or the model's option `threads`, which is fixed when it loads."""


def sampling_fields(config: GenerationConfig, model: Model) -> dict[str, Any]:
    if not isinstance(config, GenerationConfig):
        raise RequestError("config: should be a GenerationConfig.", param="config")
    for name in ("max_length", "max_context_length"):
        if (value := getattr(config, name)) is not None and (type(value) is not int or value < 1):
            raise RequestError(f"{name}: should be a positive integer.", param=name)
    if config.num_threads not in (0, model.settings.options.get("threads")):
        raise RequestError(
            "num_threads: threads are fixed when the model loads. Pass "
            f"options={{'threads': {config.num_threads}}} to the Pipeline.",
            param="num_threads",
        )
    temperature = config.temperature if config.do_sample else 0
    return {"temperature": temperature, "top_k": config.top_k, "top_p": config.top_p}


def room_after(length: int, config: GenerationConfig) -> int | None:
    """The most tokens that may follow a prompt of this length."""
    if config.max_length is None:
        return None
    if length >= config.max_length:
        raise too_long(length, config, "max_length")
    return config.max_length - length


def too_long(length: int, config: GenerationConfig, name: str) -> RequestError:
    message = f"{name} is {getattr(config, name)}, and the prompt has {length} tokens."
    return RequestError(message, param=name, code="context_length_exceeded")


@dataclass(frozen=True)
class ModelConfig:
    """None where the model has no such thing, or its backend does not tell."""

    vocab_size: int
    hidden_size: int | None
    intermediate_size: int | None
    num_hidden_layers: int | None
    num_attention_heads: int | None
    num_key_value_heads: int | None
    max_length: int | None
    """The context that it is loaded with."""
    rope_theta: float | None
    rope_scaling: float | None
    scale_depth: float | None
    bos_token_id: int | None
    eos_token_id: int | None
    pad_token_id: int | None
    sep_token_id: int | None
    end_token_ids: frozenset[int]
    """Every token that ends a reply. `eos_token_id` is one of them."""


def read_model_config(architecture: Mapping[str, Any], tokenizer: Tokenizer) -> ModelConfig:
    ids = {piece: id for id, piece in enumerate(tokenizer.pieces)}
    named = tokenizer.template_variables.items()
    known = {f"{name}_id": ids.get(text.encode()) for name, text in named if text}
    if known.get("eos_token_id") not in tokenizer.end_tokens:
        known["eos_token_id"] = min(tokenizer.end_tokens, default=None)
    values: dict[str, Any] = {**architecture, **known, "vocab_size": len(tokenizer.pieces)}
    values["end_token_ids"] = tokenizer.end_tokens
    return ModelConfig(**{field.name: values.get(field.name) for field in fields(ModelConfig)})  # type: ignore[arg-type]

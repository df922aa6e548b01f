"""Ollama's `options`, as a chat's fields."""

from typing import Any

from pydantic import Field

from gateway import RequestObject

RENAMED = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
SHARED = (
    *("seed", "stop", "temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("presence_penalty", "frequency_penalty", "repeat_last_n"),
    *("mirostat", "mirostat_tau", "mirostat_eta"),
)
FIELDS = RENAMED | {name: name for name in SHARED}
PARAMS = {field: f"options.{option}" for option, field in FIELDS.items()}


class Options(RequestObject):
    num_predict: int | None = Field(None, description="-1 and -2 are the rest of the context.")
    seed: int | None = None
    stop: list[str] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: int | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None

    # The rest are the operator's to set, or belong to samplers that Ollama has dropped too.
    tfs_z: float | None = None
    penalize_newline: bool | None = None
    num_ctx: int | None = None
    num_keep: int | None = None
    num_batch: int | None = None
    num_thread: int | None = None
    num_gpu: int | None = None
    main_gpu: int | None = None
    numa: bool | None = None
    low_vram: bool | None = None
    f16_kv: bool | None = None
    use_mmap: bool | None = None
    use_mlock: bool | None = None
    logits_all: bool | None = None
    vocab_only: bool | None = None
    embedding_only: bool | None = None

    def as_fields(self) -> dict[str, Any]:
        fields = {field: getattr(self, option) for option, field in FIELDS.items()}
        if self.num_predict == -2:
            fields["max_tokens"] = -1
        return fields

    def omitted(self) -> list[str]:
        return [f"options.{name}" for name in sorted(self.model_fields_set - FIELDS.keys())]

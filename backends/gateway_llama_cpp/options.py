"""A model's `options`."""

from typing import Literal, TypeAlias

from pydantic import BaseModel, Field

Quantization: TypeAlias = Literal["f32", "f16", "q8_0", "q4"]


class Options(BaseModel):
    quantization: Quantization | None = None
    threads: int | None = Field(None, ge=1, le=512)
    gpu_layers: int = Field(-1, ge=-1, lt=2**31)
    cache_tokens: int | None = Field(None, ge=2, lt=2**31)
    max_sequences: int = Field(64, ge=1, le=256)
    batch_tokens: int | None = Field(None, ge=1, le=2**16)

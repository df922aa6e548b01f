"""A model's `options`."""

from typing import Literal

from pydantic import Field

from gateway_common.sizing import EngineOptions


class Options(EngineOptions):
    device: str = Field("auto", min_length=1)
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    quantization: Literal["q8_0"] | None = None
    cache_memory_fraction: float = Field(0.5, gt=0, lt=1)
    cuda_graphs: bool = True
    trust_remote_code: bool = False

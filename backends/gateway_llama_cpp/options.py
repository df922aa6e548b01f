"""A model's `options`."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field, ValidationInfo, field_validator

from gateway_common.sizing import EngineOptions

Quantization: TypeAlias = Literal["f32", "f16", "q8_0", "q4"]
CacheType: TypeAlias = Literal["f32", "f16", "bf16", "q8_0", "q4_0"]


class Options(EngineOptions):
    quantization: Quantization | None = None
    gpu_layers: Annotated[int, Field(ge=-1, lt=2**31)] | Literal["auto"] = "auto"
    tensor_split: list[Annotated[float, Field(ge=0, allow_inf_nan=False)]] = []
    expert_cache_bytes: int = Field(0, ge=0, lt=2**60)
    kv_cache_type: CacheType | None = None
    flash_attention: bool | None = None
    cpu_kernels: bool = True
    mtp: bool = True
    adapter: str | None = Field(None, min_length=1)
    mmproj: str | None = Field(None, min_length=1)

    @field_validator("flash_attention")
    @classmethod
    def _suits_the_cache(cls, is_on: bool | None, info: ValidationInfo) -> bool | None:
        if is_on is False and str(info.data.get("kv_cache_type")).startswith("q"):
            raise ValueError("a quantised kv_cache_type needs it")
        return is_on

    @field_validator("tensor_split")
    @classmethod
    def _has_a_share(cls, shares: list[float]) -> list[float]:
        if shares and not any(shares):
            raise ValueError("some GPU needs a share above 0")
        return shares

"""A model's `options`."""

from typing import Literal, TypeAlias

from pydantic import Field

from gateway_common.sizing import Sizes

Quantization: TypeAlias = Literal["f32", "f16", "q8_0", "q4"]


class Options(Sizes):
    quantization: Quantization | None = None
    gpu_layers: int = Field(-1, ge=-1, lt=2**31)

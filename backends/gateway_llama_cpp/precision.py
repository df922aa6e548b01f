"""What decides how a loaded model's results are rounded."""

from dataclasses import dataclass

import llama_cpp as llama

from gateway_llama_cpp.options import CacheType

# Quantised kernels round the activations too, and a change of batch moves those roundings.
TOLERANCES = {llama.LLAMA_FTYPE_ALL_F32: 0.01, llama.LLAMA_FTYPE_MOSTLY_F16: 0.25}
COARSE_TOLERANCE = 1.5


@dataclass(frozen=True)
class Precision:
    file_type: int
    cache_type: CacheType
    kernels: str | None
    """The version of the CPU kernels, where they are on."""

    @property
    def tolerance(self) -> float:
        if self.cache_type not in ("f32", "f16"):
            return COARSE_TOLERANCE
        return TOLERANCES.get(self.file_type, COARSE_TOLERANCE)

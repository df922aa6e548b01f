"""The arrays that decoding passes around."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Ids: TypeAlias = NDArray[np.int32]
CacheKeys: TypeAlias = NDArray[np.int64]
"""What each position of the KV cache holds: a token's id, or an embedding's negative digest."""
Bitmask: TypeAlias = NDArray[np.uint8]
"""A bit for each token, set if it is allowed: `np.packbits(allowed, bitorder="little")`."""


def fitted(values: Floats, size: int) -> Floats:
    """Another model's logits. Models of one family pad their vocabularies to different sizes."""
    missing = size - len(values)
    return np.pad(values, (0, missing), constant_values=-np.inf) if missing > 0 else values[:size]

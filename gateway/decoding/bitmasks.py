"""Operations on packed sets of allowed tokens."""

from collections.abc import Sequence

import numpy as np

from gateway.decoding.arrays import Bitmask, Floats

# For each byte, what its eight tokens' logits gain. Adding is several times as fast as selecting.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_OFFSETS = np.where(_BITS, 0, -np.inf).astype(np.float32)


def size_for(vocabulary: int) -> int:
    return -(-vocabulary // 8)


def allows(bitmask: Bitmask, token: int) -> bool:
    return bool(bitmask.item(token >> 3) >> (token & 7) & 1)


def allow(bitmask: Bitmask, tokens: Sequence[int]) -> None:
    if tokens:
        np.bitwise_or.at(bitmask, *_positions(tokens))


def forbid(bitmask: Bitmask, tokens: Sequence[int]) -> None:
    if tokens:
        indexes, bits = _positions(tokens)
        np.bitwise_and.at(bitmask, indexes, ~bits)


def masked(values: Floats, bitmask: Bitmask) -> Floats:
    """A copy with `-inf` added to the forbidden tokens."""
    offsets: Floats = _OFFSETS.take(bitmask, axis=0).reshape(-1)[: len(values)]
    with np.errstate(invalid="ignore"):
        offsets += values
    return offsets


def _positions(tokens: Sequence[int]) -> tuple[np.ndarray, Bitmask]:
    ids = np.array(tokens, np.intp)
    return ids >> 3, (1 << (ids & 7)).astype(np.uint8)

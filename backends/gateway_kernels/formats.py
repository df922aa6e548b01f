"""GGUF's formats of weights. A block of many rows is decoded at once, a row to a lane."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from gateway_kernels.isa import Isa
from gateway_kernels.tracing import F32, I16, I32, Value, constant, maximum, select
from gateway_kernels.vectors import load_transposed, rounded_product

EACH_BYTE = 0x01010101
LARGEST_SHORT_WEIGHT = 4095
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class Group(NamedTuple):
    """Neighbouring weights of a row. Each is `scale * integer + offset`."""

    words: Sequence[Value]
    """The integers, packed. Under 8 bits, each is an unsigned byte. The rest are signed."""
    scale: Value
    offset: Value | None = None


class Block:
    """Reads fields by their offsets in bytes, and never beyond the block."""

    def __init__(self, isa: Isa, rows: Sequence[Value], size: int) -> None:
        self.isa, self._rows, self._size = isa, rows, size
        self._loaded: dict[int, list[Value]] = {}

    def words(self, offset: int, count: int) -> list[Value]:
        """Their number is a multiple of 4."""
        starts = range(offset, offset + 4 * count, 16)
        return [word for start in starts for word in self._sixteen_bytes(start)]

    def field(self, offset: int) -> Value:
        """The byte at `offset` comes lowest, below what is left of its word."""
        start = min(offset - offset % 16, self._size - 16)
        word, byte = divmod(offset - start, 4)
        return self._sixteen_bytes(start)[word] >> 8 * byte

    def bits(self, offset: int, first: int, count: int) -> Value:
        bits: Value = (self.field(offset) >> first) & (2**count - 1)
        return bits

    def half(self, offset: int) -> Value:
        return self.isa.widen_halves(self.field(offset).to(I16))

    def nibbles(self, offset: int) -> list[Value]:
        """The low halves of 16 bytes, and then the high."""
        return [_bits(word, first, 4) for first in (0, 4) for word in self.words(offset, 4)]

    def _sixteen_bytes(self, start: int) -> list[Value]:
        if start not in self._loaded:
            self._loaded[start] = load_transposed([row + start for row in self._rows])
        return self._loaded[start]


@dataclass(frozen=True)
class Format:
    name: str
    block_values: int
    block_bytes: int
    group_values: int
    bits: int
    """Of an integer, once it is decoded."""
    decode: Callable[[Block], Iterator[Group]] = field(repr=False)


def _bits(word: Value, first: int, count: int, to: int = 0) -> Value:
    """From each byte of the word, moved so that they start at the bit `to`."""
    moved = word >> (first - to) if first >= to else word << (to - first)
    bits: Value = moved & (EACH_BYTE * (2**count - 1) << to)
    return bits


def _centered(words: Sequence[Value], scale: Value, zero: int) -> Group:
    return Group(words, scale, scale * -float(zero))


def _with_fifth_bits(block: Block, offset: int) -> list[Value]:
    """A word of single bits comes before the nibbles."""
    high = block.words(offset, 4)[0]
    # The multiplication copies each of four bits to the fifth bit of its own byte.
    spread = (((high >> 4 * at) & 15) * 0x02040810 & EACH_BYTE << 4 for at in range(8))
    return [low | bit for low, bit in zip(block.nibbles(offset + 4), spread, strict=True)]


def _q4_0(block: Block) -> Iterator[Group]:
    yield _centered(block.nibbles(2), block.half(0), 8)


def _q4_1(block: Block) -> Iterator[Group]:
    yield Group(block.nibbles(4), block.half(0), block.half(2))


def _q5_0(block: Block) -> Iterator[Group]:
    yield _centered(_with_fifth_bits(block, 2), block.half(0), 16)


def _q5_1(block: Block) -> Iterator[Group]:
    yield Group(_with_fifth_bits(block, 4), block.half(0), block.half(2))


def _q8_0(block: Block) -> Iterator[Group]:
    yield Group(block.words(2, 8), block.half(0))


def _iq4_nl(block: Block) -> Iterator[Group]:
    yield Group([block.isa.look_up(IQ4_VALUES, each) for each in block.nibbles(2)], block.half(0))


def _iq4_xs(block: Block) -> Iterator[Group]:
    for at in range(8):
        low, high = block.bits(4 + at // 2, at % 2 * 4, 4), block.bits(2, 2 * at, 2)
        words = [block.isa.look_up(IQ4_VALUES, each) for each in block.nibbles(8 + 16 * at)]
        yield Group(words, block.half(0) * ((low | high << 4) - 32).to(F32))


def _mxfp4(block: Block) -> Iterator[Group]:
    table, exponent = [value + 12 for value in FP4_VALUES], block.bits(0, 0, 8)
    words = [block.isa.look_up(table, each) for each in block.nibbles(1)]
    yield _centered(words, select(exponent > 1, (exponent - 1) << 23, 0).view(F32), 12)


def _two_bits(block: Block, offset: int, at: int) -> list[Value]:
    """Of the sixteen weights in group `at`, as Q2_K, Q3_K and Q6_K lay them out."""
    return [_bits(it, at & 6, 2) for it in block.words(offset + at // 8 * 32 + at % 2 * 16, 4)]


def _q2_k(block: Block) -> Iterator[Group]:
    scale, least = block.half(80), block.half(82) * -1.0
    for at in range(16):
        factors = block.bits(at, 0, 4).to(F32), block.bits(at, 4, 4).to(F32)
        yield Group(_two_bits(block, 16, at), scale * factors[0], least * factors[1])


def _q3_k(block: Block) -> Iterator[Group]:
    scale = block.half(108)
    for at in range(16):
        factor = block.bits(96 + at % 8, at // 8 * 4, 4)
        factor |= block.bits(104 + at % 4, at // 4 * 2, 2) << 4
        pairs = zip(_two_bits(block, 32, at), block.words(at % 2 * 16, 4), strict=True)
        words = [low | _bits(high, at // 2, 1, to=2) for low, high in pairs]
        yield _centered(words, scale * (factor - 32).to(F32), 4)


def _k_groups(block: Block, offset: int) -> Iterator[Group]:
    """The nibbles at `offset`, with the six-bit scales and minimums that Q4_K and Q5_K share."""
    scale, least = block.half(0), block.half(2) * -1.0
    _, scales, minimums, both = block.words(0, 4)
    factors = [
        (_bits(word, 0, 6), _bits(both, first, 4) | _bits(word, 6, 2, to=4))
        for word, first in ((scales, 0), (minimums, 4))
    ]
    for at in range(8):
        own = [((each[at // 4] >> at % 4 * 8) & 255).to(F32) for each in factors]
        words = [_bits(word, at % 2 * 4, 4) for word in block.words(offset + at // 2 * 32, 8)]
        yield Group(words, scale * own[0], least * own[1])


def _q4_k(block: Block) -> Iterator[Group]:
    return _k_groups(block, 16)


def _q5_k(block: Block) -> Iterator[Group]:
    for at, group in enumerate(_k_groups(block, 48)):
        pairs = zip(group.words, block.words(16, 8), strict=True)
        yield group._replace(words=[low | _bits(high, at, 1, to=4) for low, high in pairs])


def _q6_k(block: Block) -> Iterator[Group]:
    scale = block.half(208)
    for at in range(16):
        lows = block.words(at // 8 * 64 + at % 4 * 16, 4)
        pairs = zip(lows, _two_bits(block, 128, at), strict=True)
        words = [_bits(low, at & 4, 4) | high << 4 for low, high in pairs]
        factor = (block.field(192 + at) << 24).shift_signed(24)
        yield _centered(words, scale * factor.to(F32), 32)


def _as_shorts(block: Block, widen: Callable[[Value], Value]) -> Iterator[Group]:
    """Rounds 32 floats of 16 bits to integers of 13."""
    halves = [word.view(I16) for word in block.words(0, 16)]
    # Without their signs, floats are ordered as their bits are.
    largest = reduce(maximum, (each & 0x7FFF for each in halves))
    largest = widen(maximum(largest, largest.shuffle([at ^ 1 for at in range(largest.lanes)])))
    limit = constant(LARGEST_SHORT_WEIGHT, F32, largest.lanes)
    factor = select(largest > 1e-30, limit / largest, 0.0)
    words = [rounded_product(widen(each), factor).to(I16).view(I32) for each in halves]
    yield Group(words, (largest / limit).shuffle(range(0, largest.lanes, 2)))


def _f16(block: Block) -> Iterator[Group]:
    return _as_shorts(block, block.isa.widen_halves)


def _bf16(block: Block) -> Iterator[Group]:
    return _as_shorts(block, lambda bits: (bits.to(I32) << 16).view(F32))


FORMATS = {
    each.name: each
    for each in (
        Format("f16", 32, 64, 32, 16, _f16),
        Format("bf16", 32, 64, 32, 16, _bf16),
        Format("q8_0", 32, 34, 32, 8, _q8_0),
        Format("q5_1", 32, 24, 32, 5, _q5_1),
        Format("q5_0", 32, 22, 32, 5, _q5_0),
        Format("q4_1", 32, 20, 32, 4, _q4_1),
        Format("q4_0", 32, 18, 32, 4, _q4_0),
        Format("mxfp4", 32, 17, 32, 5, _mxfp4),
        Format("iq4_nl", 32, 18, 32, 8, _iq4_nl),
        Format("iq4_xs", 256, 136, 32, 8, _iq4_xs),
        Format("q6_K", 256, 210, 16, 6, _q6_k),
        Format("q5_K", 256, 176, 32, 5, _q5_k),
        Format("q4_K", 256, 144, 32, 4, _q4_k),
        Format("q3_K", 256, 110, 16, 3, _q3_k),
        Format("q2_K", 256, 84, 16, 2, _q2_k),
    )
}

"""The integers in which a format is multiplied on an instruction set, for weights and inputs."""

from dataclasses import dataclass
from functools import reduce

from gateway_kernels.formats import Format, Group
from gateway_kernels.isa import LARGEST_BYTE, Isa
from gateway_kernels.tracing import (
    F32,
    I8,
    I16,
    I32,
    Value,
    constant,
    loop,
    maximum,
    select,
)
from gateway_kernels.vectors import rounded_product

CHUNK = 256
"""The columns that are multiplied at a time. Their unpacked weights stay in the first cache."""
# With formats.LARGEST_SHORT_WEIGHT, a sum of 32 products just fits in 32 bits.
LARGEST_SHORT_INPUT = 16383


@dataclass(frozen=True)
class Arithmetic:
    """A chunk of an input's row is a record: its integers, its blocks' scales, its groups' sums."""

    isa: Isa
    format: Format

    @property
    def in_shorts(self) -> bool:
        """Without VNNI, products of full bytes saturate. Shorts are as fast, and more exact."""
        return self.format.bits > 8 or (self.format.bits == 8 and not self.isa.has_vnni)

    @property
    def value_bytes(self) -> int:
        return 2 if self.in_shorts else 1

    @property
    def group_words(self) -> int:
        return self.format.group_values * self.value_bytes // 4

    @property
    def scales_at(self) -> int:
        return CHUNK * self.value_bytes

    @property
    def sums_at(self) -> int:
        return self.scales_at + 32

    @property
    def record_bytes(self) -> int:
        return self.scales_at + (64 if self.format.group_values == 32 else 128)

    def adapt(self, group: Group) -> Group:
        """To unsigned bytes or to shorts. Bytes have an offset, and shorts have none."""
        if self.format.bits != 8:
            return group
        if not self.in_shorts:
            return Group([it ^ 0x80808080 for it in group.words], group.scale, group.scale * -128.0)
        shorts = [word.view(I16) for word in group.words]
        words = [each.shift_signed(8) for pair in shorts for each in (pair << 8, pair)]
        return Group([each.view(I32) for each in words], group.scale)

    def quantize(self, source: Value, record: Value, blocks: Value) -> None:
        """A block has one scale, as in llama.cpp. If a value is not finite, nor is that scale."""
        size, group = self.format.block_values, self.format.group_values
        limit = constant(LARGEST_SHORT_INPUT if self.in_shorts else LARGEST_BYTE, F32)
        for block in loop(blocks):
            first = source + block * (4 * size)
            parts = [(first + 4 * at).load(F32, group) for at in range(0, size, group)]
            magnitudes = reduce(maximum, (part.view(I32) & 0x7FFFFFFF for part in parts))
            largest = magnitudes.reduce("smax").view(F32)
            scale, factor = largest / limit, select(largest > 1e-30, limit / largest, 0.0)
            (record + self.scales_at + block * 4).store(scale)
            for at, part in enumerate(parts):
                integers, index = rounded_product(part, factor), block * len(parts) + at
                (record + index * (4 * self.group_words)).store(self._pack(integers))
                if not self.in_shorts:
                    total = integers.reduce("add").to(F32)
                    (record + self.sums_at + index * 4).store(
                        total if size == CHUNK else total * scale
                    )

    def _pack(self, integers: Value) -> Value:
        if not self.in_shorts:
            return integers.to(I8)
        if self.format.bits > 8:
            return integers.to(I16)
        # `adapt` parts the even bytes of each word from the odd.
        order = [start + at for start in range(0, integers.lanes, 4) for at in (0, 2, 1, 3)]
        return integers.to(I16).shuffle(order)


class Dot:
    """Sums one group's products of a vector of weights with an input."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._isa, self._in_shorts = arithmetic.isa, arithmetic.in_shorts
        self._total = constant(0, I32, self._isa.lanes)
        # Without VNNI, products of small weights are summed in 16 bits for as long as that is safe.
        self._capacity = 32767 // (2 * LARGEST_BYTE * (2**arithmetic.format.bits - 1))
        self._narrow, self._count = constant(0, I16, 2 * self._isa.lanes), 0

    def add(self, weights: Value, inputs: Value) -> None:
        if self._in_shorts:
            self._total = self._isa.add_shorts(self._total, weights, inputs)
        elif self._isa.has_vnni:
            self._total = self._isa.add_bytes(self._total, weights, inputs)
        else:
            self._narrow = self._isa.add_bytes(self._narrow, weights, inputs)
            self._count += 1
            if self._count == self._capacity:
                self._widen()

    def total(self) -> Value:
        if self._count:
            self._widen()
        return self._total.to(F32)

    def _widen(self) -> None:
        lanes = self._narrow.lanes
        self._total = self._isa.add_shorts(self._total, self._narrow, constant(1, I16, lanes))
        self._narrow, self._count = constant(0, I16, lanes), 0

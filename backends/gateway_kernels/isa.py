"""The instruction sets, and the few operations that each spells in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from llvmlite import binding

from gateway_kernels.tracing import F16, F32, I8, I16, I32, Value, call, constant, in_order, select

LARGEST_BYTE = 127


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int
    """Of 32 bits, in a vector."""
    registers: int
    has_vnni: bool
    """Whether it sums products of bytes straight into 32 bits."""
    features: tuple[str, ...] = ()
    """LLVM's names. Without any, the operations are plain arithmetic, which runs anywhere."""

    def add_bytes(self, total: Value, unsigned: Value, signed: Value) -> Value:
        """Adds products of bytes to each lane: four with VNNI, and otherwise two, in 16 bits."""
        unsigned, signed = unsigned.view(I8), signed.view(I8)
        if not self.features:
            pairs = _sum_pairs((unsigned.to(total.element) & 255) * signed.to(total.element))
            return total + (_sum_pairs(pairs) if self.has_vnni else pairs)
        if self.has_vnni:
            return self._vnni("vpdpbusd", total, unsigned, signed)
        return _add(total, self._x86("pmadd.ub.sw", "pmaddubs.w"), unsigned, signed)

    def add_shorts(self, total: Value, left: Value, right: Value) -> Value:
        """Adds two products of 16-bit integers to each lane."""
        left, right = left.view(I16), right.view(I16)
        if not self.features:
            return total + _sum_pairs(left.to(I32) * right.to(I32))
        if self.has_vnni:
            return self._vnni("vpdpwssd", total, left, right)
        return _add(total, self._x86("pmadd.wd", "pmaddw.d"), left, right)

    def widen_halves(self, bits: Value) -> Value:
        """From the bits of float16, as 16-bit integers, to float32."""
        if self.features:
            return bits.view(F16).to(F32)
        # LLVM would call a helper that the process may lack.
        moved = (bits.to(I32) & 0x7FFF) << 13
        finite = (moved.view(F32) * 2.0**112).view(I32)
        magnitude = select(moved < 0x7C00 << 13, finite, moved | 0x7F800000)
        return (magnitude | bits.to(I32) >> 31 << 31).view(F32)

    def look_up(self, table: Sequence[int], indexes: Value) -> Value:
        """Replaces each byte, which is under 16, with the table's."""
        indexes = indexes.view(I8)
        if self.features:
            repeated = constant(list(table) * (self.lanes // 4), I8)
            return call(self._x86("pshuf.b", "pshuf.b"), indexes.type, repeated, indexes).view(I32)
        for_each = constant(0, I8, indexes.lanes)
        for index, entry in enumerate(table):
            for_each = select(indexes.equals(index), entry, for_each)
        return for_each.view(I32)

    def _vnni(self, name: str, total: Value, *factors: Value) -> Value:
        function = f"llvm.x86.avx512.{name}.{32 * self.lanes}"
        return in_order(call(function, total.type, total, *factors), "v")

    def _x86(self, avx2: str, avx512: str) -> str:
        return f"llvm.x86.avx512.{avx512}.512" if self.lanes == 16 else f"llvm.x86.avx2.{avx2}"


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
PORTABLE = Isa("portable code", 4, 32, has_vnni=True)
ISAS = (
    Isa("AVX-512 VNNI", 16, 32, True, (*_AVX512, "avx512vnni")),
    Isa("AVX-512", 16, 32, False, _AVX512),
    Isa("AVX-VNNI", 8, 16, True, (*_AVX2, "avxvnni")),
    Isa("AVX2", 8, 16, False, _AVX2),
    PORTABLE,
)


@cache
def supported_isas() -> list[Isa]:
    """On this processor, with the best first."""
    present = binding.get_host_cpu_features()
    return [isa for isa in ISAS if all(present.get(each) for each in isa.features)]


def best_isa() -> Isa:
    return supported_isas()[0]


def _add(total: Value, product: str, *factors: Value) -> Value:
    # Left to itself, LLVM finishes one sum before it starts the next, and runs out of registers.
    return in_order(total + call(product, total.type, *factors), "v")


def _sum_pairs(values: Value) -> Value:
    even, odd = (values.shuffle(range(first, values.lanes, 2)) for first in (0, 1))
    return even + odd

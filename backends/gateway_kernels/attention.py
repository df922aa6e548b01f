"""What the two kernels for attention share. They compute in float32, with exponents in base 2."""

from dataclasses import dataclass

from gateway_kernels.calls import Call, Kernel
from gateway_kernels.tracing import (
    CACHE_LINE,
    F32,
    I16,
    I32,
    I64,
    Operand,
    Value,
    clear,
    constant,
    copy,
    fma,
    maximum,
    minimum,
    scratch,
    select,
    when,
)
from gateway_kernels.vectors import LOG2_E, exp2

HIDDEN = -1024  # The bits of minus infinity in float16, as a signed integer.
LOWEST_SCORE = -1e30  # It is finite, so that the difference of two is a number.


@dataclass(frozen=True)
class Attention(Kernel):
    """Its arrays, of which the last three may be absent:

    - out: (sequences, tokens, heads, value width), float32
    - queries: (sequences, heads, tokens, key width), float32
    - keys: (sequences or 1, key heads, cells, key width), float16
    - values: (sequences or 1, key heads, cells, value width), float16
    - mask: (sequences or 1, 1, tokens, positions), float16, added to the scores
    - sinks: (heads,), float32, each head's score for attending to nothing
    - cells: (sequences, positions), int32, where each position is. Negative ones are masked.

    Whatever a masked cell holds has no effect. A query that sees nothing gives zeros.
    """

    key_width: int
    value_width: int
    group: int
    """How many heads share a key head."""
    scale: float
    softcap: float = 0.0
    has_mask: bool = True
    has_sinks: bool = False
    has_cells: bool = False

    @property
    def query_factor(self) -> float:
        return self.scale * LOG2_E

    def load_cached(self, row: Value, column: Operand, lanes: int) -> Value:
        return self.isa.widen_halves((row + column * 2).load(I16, lanes))

    def prefetch(self, key: Value, value: Value) -> None:
        for row, width in (key, self.key_width), (value, self.value_width):
            for at in range(0, width * 2, CACHE_LINE):
                (row + at).prefetch()

    def capped(self, scores: Value) -> Value:
        if not self.softcap:
            return scores
        cap = self.softcap * LOG2_E
        doubled = scores * (2 * LOG2_E / cap)
        power = exp2(select(doubled > 60.0, 60.0, doubled))
        return (power - 1.0) / (power + 1.0) * cap

    def masked(self, scores: Value, mask: Value) -> Value:
        """A masked key's score may be NaN."""
        return select(mask < LOWEST_SCORE, mask, fma(mask, LOG2_E, scores))


class Operands:
    def __init__(self, kernel: Attention, call: Call) -> None:
        self._kernel = kernel
        self.out, self.queries, self._keys, self._values, *optional = call.arrays(7)
        self._mask, self._sinks, self._cells = optional
        self.sequences, self.heads, self.tokens, _ = self.queries.shape
        self.key_heads = self._keys.shape[1]
        self.positions = self._cells.shape[3] if kernel.has_cells else self._keys.shape[2]

    def cell(self, sequence: Value, position: Value) -> Value:
        """A valid one, even beyond the last position."""
        position = minimum(position, self.positions - 1)
        if not self._kernel.has_cells:
            return position
        return maximum(self._cells.at(0, 0, sequence, position).load(I32).to(I64), 0)

    def key_and_value(self, sequence: Value, head: Operand, cell: Value) -> tuple[Value, Value]:
        sequence = minimum(sequence, self._keys.shape[0] - 1)
        return self._keys.at(sequence, head, cell), self._values.at(sequence, head, cell)

    @property
    def head_strides(self) -> tuple[Value, Value]:
        return self._keys.strides[1], self._values.strides[1]

    def read_mask(
        self, target: Value, sequence: Value, token: Value, position: Value, size: int
    ) -> Value:
        """Copies `size` entries, and returns their bits. Any past the end are hidden."""
        if self._kernel.has_mask:
            source = self._mask.at(minimum(sequence, self._mask.shape[0] - 1), 0, token, position)
        else:
            source = scratch(2 * size)
            clear(source, 2 * size)
        left = self.positions - position
        with when(left >= size):
            target.store(source.load(I16, size))
        with when(left < size):
            target.store(constant(HIDDEN, I16, size))
            copy(target, source, left * 2)
        return target.load(I16, size)

    def sink(self, head: Value) -> tuple[Value, Value]:
        """The highest score and the sum of weights, before any key is seen."""
        if not self._kernel.has_sinks:
            return constant(LOWEST_SCORE, F32), constant(0, F32)
        score = self._sinks.at(0, 0, 0, head).load(F32) * LOG2_E
        return maximum(score, LOWEST_SCORE), constant(1, F32)


def reciprocal(total: Value) -> Value:
    return select(total.equals(0.0), 0.0, constant(1, F32) / total)

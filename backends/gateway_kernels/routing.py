"""Sorts a product's rows by the expert that each is for. A plain product has one expert."""

from typing import NamedTuple

from gateway_kernels.calls import Array
from gateway_kernels.tracing import (
    CACHE_LINE,
    I32,
    I64,
    POINTER,
    Value,
    Variable,
    ceil_divide,
    clear,
    constant,
    loop,
    minimum,
    when,
)

SEGMENT_ROWS = 256


class Segment(NamedTuple):
    """Neighbours in the sorted order, which are for one expert."""

    expert: Value
    first: Value
    rows: Value


def table_bytes(rows: int, experts: int) -> int:
    return 16 * rows + 8 * experts + 24 * (experts + rows // SEGMENT_ROWS) + 2 * CACHE_LINE


class Routing:
    """Tables in the workspace. One thread calls `sort`, and afterwards all may read them."""

    def __init__(self, workspace: Value, rows: Value, experts: Value) -> None:
        self._workspace, self._experts = workspace, experts
        self._next_at = rows * 16 + 16
        self._segments_at = self._next_at + experts * 8
        size = self._segments_at + (experts + rows // SEGMENT_ROWS) * 24
        self.end = workspace + ceil_divide(size, CACHE_LINE) * CACHE_LINE

    def sort(self, out: Array, inputs: Array, ids: Array | None) -> None:
        """A row whose expert is -1 is left out, and its output is zero."""

        def expert_of(token: Value, slot: Value) -> Value:
            return ids.at(0, 0, token, slot).load(I32).to(I64) if ids else constant(0)

        tokens, slots = out.shape[1], out.shape[2]
        clear(self._next_row(constant(0)), self._experts * 8)
        for token in loop(tokens):
            for slot in loop(slots):
                expert = expert_of(token, slot)
                with when(expert >= 0):
                    self._take_row(expert)
                with when(expert < 0):
                    clear(out.at(0, token, slot), out.shape[3] * 4)
        self._make_segments()
        for token in loop(tokens):
            for slot in loop(slots):
                expert = expert_of(token, slot)
                with when(expert >= 0):
                    entry = self._row(self._take_row(expert))
                    entry.store(inputs.at(0, token, slot % inputs.shape[2]))
                    (entry + 8).store(out.at(0, token, slot))

    def rows(self) -> Value:
        return self._workspace.load(I64)

    def segments(self) -> Value:
        return (self._workspace + 8).load(I64)

    def segment(self, index: Value) -> Segment:
        return Segment(*((self._segment(index) + 8 * at).load(I64) for at in range(3)))

    def input_of(self, row: Value) -> Value:
        return self._row(row).load(POINTER)

    def output_of(self, row: Value) -> Value:
        return (self._row(row) + 8).load(POINTER)

    def _make_segments(self) -> None:
        """Turns each expert's count of rows into the index of its first."""
        rows, segments = Variable(0), Variable(0)
        for expert in loop(self._experts):
            count = self._next_row(expert).load(I64)
            self._next_row(expert).store(rows.value)
            for first in loop(count, step=SEGMENT_ROWS):
                segment = Segment(expert, rows.value + first, minimum(count - first, SEGMENT_ROWS))
                for at, field in enumerate(segment):
                    (self._segment(segments.value) + 8 * at).store(field)
                segments.value += 1
            rows.value += count
        self._workspace.store(rows.value)
        (self._workspace + 8).store(segments.value)

    def _take_row(self, expert: Value) -> Value:
        row = self._next_row(expert).load(I64)
        self._next_row(expert).store(row + 1)
        return row

    def _row(self, index: Value) -> Value:
        return self._workspace + 16 + index * 16

    def _next_row(self, expert: Value) -> Value:
        return self._workspace + self._next_at + expert * 8

    def _segment(self, index: Value) -> Value:
        return self._workspace + self._segments_at + index * 24

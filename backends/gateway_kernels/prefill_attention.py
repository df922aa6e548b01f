"""Flash attention for many queries, which is bound by arithmetic. Each lane holds a query."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from gateway_kernels.attention import HIDDEN, Attention, Operands, reciprocal
from gateway_kernels.calls import Call, Shape
from gateway_kernels.isa import Isa
from gateway_kernels.tracing import (
    BOOL,
    F32,
    I16,
    I32,
    Operand,
    Value,
    Variable,
    ceil_divide,
    clear,
    constant,
    fma,
    loop,
    maximum,
    minimum,
    scratch,
    when,
)
from gateway_kernels.vectors import exp2, load_transposed

KEYS = 64
"""How many are converted to float32 at a time, and then seen by all the queries of a task."""
TASK_BYTES = 2**17
"""Of a task's queries and outputs, which stay in the second cache."""
WIDTH_STEP = 8


def tile_shape(isa: Isa) -> tuple[int, int]:
    """The vectors of queries, and the keys or columns, whose sums fill the registers."""
    return (2, 8) if isa.registers == 32 else (3, 4)


@dataclass(frozen=True)
class PrefillAttention(Attention):
    """Both widths are multiples of `WIDTH_STEP`."""

    def workspace_bytes(self, shapes: Sequence[Shape], threads: int) -> int:
        return 0

    def compute(self, call: Call) -> None:
        operands = Operands(self, call)
        task = Task(self, operands)
        # The heads that share a key head count as further queries of it.
        tiles = ceil_divide(operands.tokens * self.group, task.tile_queries)
        heads = operands.sequences * operands.key_heads
        fewest = maximum(ceil_divide(tiles, task.most_tiles), ceil_divide(call.threads * 2, heads))
        size = ceil_divide(tiles, fewest)
        parts = ceil_divide(tiles, size)
        for index in call.tasks(heads * parts):
            head, first = index // parts, index % parts * size
            sequence, key_head = head // operands.key_heads, head % operands.key_heads
            task.run(sequence, key_head, first, minimum(tiles - first, size))


class Task:
    """Tiles of queries, on one key head. A line has one float for each query of a tile."""

    def __init__(self, kernel: PrefillAttention, operands: Operands) -> None:
        self._kernel, self._operands, self._lanes = kernel, operands, kernel.isa.lanes
        self._vectors, self._depth = tile_shape(kernel.isa)
        self.tile_queries = self._vectors * self._lanes
        self._line = 4 * self.tile_queries
        # A tile's lines: the queries, the outputs, the highest scores and the sums of weights.
        self._outputs_at = kernel.key_width * self._line
        self._highest_at = self._outputs_at + kernel.value_width * self._line
        self._total_at = self._highest_at + self._line
        self._tile_bytes = self._total_at + self._line
        self.most_tiles = max(TASK_BYTES // self._tile_bytes, 4)
        self._tiles = scratch(self.most_tiles * self._tile_bytes)
        self._keys = scratch(KEYS * kernel.key_width * 4)
        self._values = scratch(KEYS * kernel.value_width * 4)
        self._scores = scratch(KEYS * self._line)
        self._mask = scratch(self.tile_queries * KEYS * 2)

    def run(self, sequence: Value, key_head: Value, first_tile: Value, tiles: Value) -> None:
        self._sequence, self._key_head = sequence, key_head
        first = first_tile * self.tile_queries
        queries = tiles * self.tile_queries
        for query in loop(queries):
            self._begin(self._lane_of(query), first + query)
        for position in loop(self._operands.positions, step=KEYS):
            is_converted = Variable(constant(0, BOOL))
            for index in loop(tiles):
                tile = self._tiles + index * self._tile_bytes
                is_seen, is_plain = self._read_mask(first + index * self.tile_queries, position)
                with when(is_seen):
                    with when(~is_converted.value):
                        self._convert(position)
                        is_converted.value = constant(1, BOOL)
                    self._score(tile)
                    with when(~is_plain):
                        self._apply_mask()
                    self._add_values(tile, self._softmax(tile))
        for query in loop(minimum(queries, self._operands.tokens * self._kernel.group - first)):
            self._finish(self._lane_of(query), first + query)

    def _lane_of(self, query: Value) -> Value:
        tile, lane = query // self.tile_queries, query % self.tile_queries
        return self._tiles + tile * self._tile_bytes + lane * 4

    def _token_and_head(self, query: Value) -> tuple[Value, Value]:
        """The last token fills up the last tile."""
        group = self._kernel.group
        token = minimum(query // group, self._operands.tokens - 1)
        return token, self._key_head * group + query % group

    def _begin(self, lane: Value, query: Value) -> None:
        token, head = self._token_and_head(query)
        source = self._operands.queries.at(self._sequence, head, token)
        for column in loop(self._kernel.key_width):
            scaled = (source + column * 4).load(F32) * self._kernel.query_factor
            (lane + column * self._line).store(scaled)
        with when((query % self.tile_queries).equals(0)):
            clear(lane + self._outputs_at, self._kernel.value_width * self._line)
        highest, total = self._operands.sink(head)
        (lane + self._highest_at).store(highest)
        (lane + self._total_at).store(total)

    def _finish(self, lane: Value, query: Value) -> None:
        target = self._operands.out.at(self._sequence, *self._token_and_head(query))
        factor = reciprocal((lane + self._total_at).load(F32))
        for column in loop(self._kernel.value_width):
            output = (lane + self._outputs_at + column * self._line).load(F32)
            (target + column * 4).store(output * factor)

    def _read_mask(self, first: Value, position: Value) -> tuple[Value, Value]:
        """Whether the tile sees any of the keys, and whether its mask is all zeros."""
        seen, changed = Variable(constant(0, I16, KEYS)), Variable(constant(0, I16, KEYS))
        for lane in loop(self.tile_queries):
            token, _ = self._token_and_head(first + lane)
            target = self._mask + lane * (2 * KEYS)
            bits = self._operands.read_mask(target, self._sequence, token, position, KEYS)
            seen.value |= bits ^ HIDDEN
            changed.value |= bits
        return seen.value.reduce("or").differs(0), changed.value.reduce("or").equals(0)

    def _convert(self, position: Value) -> None:
        kernel, operands = self._kernel, self._operands
        for index in loop(KEYS):
            cell, later = (operands.cell(self._sequence, position + index + it) for it in (0, KEYS))
            kernel.prefetch(*operands.key_and_value(self._sequence, self._key_head, later))
            key, value = operands.key_and_value(self._sequence, self._key_head, cell)
            key_copy = self._keys + index * (4 * kernel.key_width)
            value_copy = self._values + index * (4 * kernel.value_width)
            self._convert_row(key_copy, key, kernel.key_width)
            parts = self._convert_row(value_copy, value, kernel.value_width)
            # Zero times NaN is NaN. So the fault moves to the key, where a mask can hide it.
            largest = reduce(maximum, (part.view(I32) & 0x7FFFFFFF for part in parts))
            with when((largest >= 0x7F800000).reduce("or")):
                clear(value_copy, 4 * kernel.value_width)
                key_copy.store(float("nan"))

    def _convert_row(self, target: Value, source: Value, width: int) -> list[Value]:
        columns = range(0, width, WIDTH_STEP)
        parts = [self._kernel.load_cached(source, column, WIDTH_STEP) for column in columns]
        for column, part in zip(columns, parts, strict=True):
            (target + 4 * column).store(part)
        return parts

    def _score(self, tile: Value) -> None:
        width = self._kernel.key_width
        for first in loop(KEYS, step=self._depth):
            keys = self._keys + first * (4 * width)
            zeros = [[constant(0, F32, self._lanes)] * self._vectors] * self._depth
            sums = self._accumulate(zeros, tile, width, keys, along=4, across=4 * width)
            for key, line in enumerate(sums):
                scores = [self._kernel.capped(each) for each in line]
                self._store_line(self._scores + (first + key) * self._line, scores)

    def _apply_mask(self) -> None:
        lanes = self._lanes
        for vector in loop(self._vectors):
            for first in loop(KEYS, step=8):
                start = self._mask + vector * (lanes * 2 * KEYS) + first * 2
                pairs = load_transposed([start + lane * 2 * KEYS for lane in range(lanes)])
                for key in range(8):
                    mask = self._kernel.isa.widen_halves((pairs[key // 2] >> key % 2 * 16).to(I16))
                    place = self._scores + (first + key) * self._line + vector * (4 * lanes)
                    place.store(self._kernel.masked(place.load(F32, lanes), mask))

    def _softmax(self, tile: Value) -> list[Value]:
        """Turns the scores into weights. Returns the factor for what was summed before."""
        before = self._load_line(tile + self._highest_at)
        highest = self._over_keys(before, lambda _, __, score, best: maximum(score, best))
        factors = [exp2(old - new) for old, new in zip(before, highest, strict=True)]

        def weigh(place: Value, vector: int, score: Value, total: Value) -> Value:
            weight = exp2(score - highest[vector])
            place.store(weight)
            return total + weight

        totals = zip(self._load_line(tile + self._total_at), factors, strict=True)
        self._store_line(tile + self._total_at, self._over_keys([a * b for a, b in totals], weigh))
        self._store_line(tile + self._highest_at, highest)
        return factors

    def _over_keys(
        self, first: Sequence[Value], step: Callable[[Value, int, Value, Value], Value]
    ) -> list[Value]:
        """Folds each vector's scores. `step` gets a place, the vector, the score and the state."""
        states = [Variable(each) for each in first]
        for key in loop(KEYS):
            for vector, state in enumerate(states):
                place = self._scores + key * self._line + vector * 4 * self._lanes
                state.value = step(place, vector, place.load(F32, self._lanes), state.value)
        return [state.value for state in states]

    def _add_values(self, tile: Value, factors: Sequence[Value]) -> None:
        width = self._kernel.value_width
        for first in loop(width, step=self._depth):
            outputs = tile + self._outputs_at + first * self._line
            places = [outputs + column * self._line for column in range(self._depth)]
            earlier = [
                [output * factor for output, factor in zip(line, factors, strict=True)]
                for line in map(self._load_line, places)
            ]
            values = self._values + first * 4
            sums = self._accumulate(earlier, self._scores, KEYS, values, along=4 * width, across=4)
            for place, line in zip(places, sums, strict=True):
                self._store_line(place, line)

    def _accumulate(
        self,
        first: Sequence[Sequence[Value]],
        lines: Value,
        count: int,
        numbers: Value,
        *,
        along: int,
        across: int,
    ) -> list[list[Value]]:
        """To each line of `first`, adds `count` lines times numbers `along` bytes apart."""
        sums = [[Variable(each) for each in line] for line in first]
        for start in loop(count, step=4):
            for step in range(4):
                line = self._load_line(lines + start * self._line + step * self._line)
                for at, own in enumerate(sums):
                    number = (numbers + start * along + (step * along + at * across)).load(F32)
                    for total, vector in zip(own, line, strict=True):
                        total.value = fma(vector, number, total.value)
        return [[total.value for total in own] for own in sums]

    def _load_line(self, place: Value) -> list[Value]:
        return [(place + 4 * at).load(F32, self._lanes) for at in self._starts()]

    def _store_line(self, place: Value, line: Sequence[Operand]) -> None:
        for at, vector in zip(self._starts(), line, strict=True):
            (place + 4 * at).store(vector)

    def _starts(self) -> range:
        return range(0, self.tile_queries, self._lanes)

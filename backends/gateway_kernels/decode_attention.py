"""Attention for a few queries, which is bound by reading the cache. Each lane holds a column.

The threads share out the positions, and not the heads, so that each reads whole cells in order.
Their partial results are merged at the end.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from gateway_kernels.attention import HIDDEN, LOWEST_SCORE, Attention, Operands, reciprocal
from gateway_kernels.calls import Call, Shape
from gateway_kernels.tracing import (
    F32,
    I16,
    POINTER,
    Value,
    Variable,
    ceil_divide,
    clear,
    constant,
    fma,
    loop,
    maximum,
    scratch,
    select,
    when,
)
from gateway_kernels.vectors import exp2, fold, sum_each

KEYS = 16
SPLITS_PER_THREAD = 2


@dataclass(frozen=True)
class DecodeAttention(Attention):
    """Both widths are multiples of the lanes."""

    @property
    def partial_bytes(self) -> int:
        """A query's highest score, its weights' sum (a vector each), and its output."""
        return 4 * (2 * self.isa.lanes + self.value_width)

    def workspace_bytes(self, shapes: Sequence[Shape], threads: int) -> int:
        sequences, tokens, heads, _ = shapes[0]
        splits = -(-threads * SPLITS_PER_THREAD // sequences)
        return sequences * splits * tokens * heads * self.partial_bytes

    def compute(self, call: Call) -> None:
        operands = Operands(self, call)
        sequences, tokens, heads = operands.sequences, operands.tokens, operands.heads
        splits = ceil_divide(call.threads * SPLITS_PER_THREAD, sequences)
        token_bytes = heads * self.partial_bytes
        split_bytes = tokens * token_bytes
        block = Block(self, operands)
        for task in call.tasks(sequences * splits):
            sequence, partials = task // splits, call.workspace + task * split_bytes
            clear(partials, split_bytes)
            for at in loop(split_bytes, step=self.partial_bytes):
                (partials + at).store(constant(LOWEST_SCORE, F32, self.isa.lanes))
            # The splits take turns, since the positions at the end may all be masked.
            step = splits * KEYS
            for position in loop(operands.positions, start=task % splits * KEYS, step=step):
                is_first = Variable(1)
                for token in loop(tokens):
                    with when(block.select(sequence, token, position, is_first.value * step)):
                        block.attend(sequence, token, partials + token * token_bytes)
                        is_first.value = constant(0)
        for task in call.tasks(sequences * tokens):
            sequence, token = task // tokens, task % tokens
            partials = call.workspace + sequence * splits * split_bytes + token * token_bytes
            for head in loop(heads):
                first, target = (
                    partials + head * self.partial_bytes,
                    operands.out.at(sequence, token, head),
                )
                self._merge(target, first, splits * split_bytes, split_bytes, operands.sink(head))

    def _merge(
        self, target: Value, first: Value, size: Value, step: Value, sink: tuple[Value, Value]
    ) -> None:
        lanes, highest = self.isa.lanes, Variable(sink[0].splat(self.isa.lanes))
        for at in loop(size, step=step):
            highest.value = maximum((first + at).load(F32, lanes), highest.value)
        total = Variable(exp2(highest.value * -1.0 + sink[0]) * sink[1])
        clear(target, 4 * self.value_width)
        for at in loop(size, step=step):
            partial = first + at
            factor = exp2(partial.load(F32, lanes) - highest.value)
            weights = fold((partial + 4 * lanes).load(F32, lanes), operator.add)
            total.value = fma(weights, factor, total.value)
            for column in loop(4 * self.value_width, step=4 * lanes):
                output, place = (partial + 8 * lanes + column).load(F32, lanes), target + column
                place.store(fma(output, factor, place.load(F32, lanes)))
        for column in loop(4 * self.value_width, step=4 * lanes):
            (target + column).store((target + column).load(F32, lanes) * reciprocal(total.value))


class Block:
    """`KEYS` positions, as one token sees them."""

    def __init__(self, kernel: DecodeAttention, operands: Operands) -> None:
        self._kernel, self._operands, self._lanes = kernel, operands, kernel.isa.lanes
        self._heads = next(count for count in (4, 3, 2, 1) if kernel.group % count == 0)
        """Those that are computed together, and share the conversion of a key."""
        self._mask = scratch(2 * KEYS)
        self._rows, self._later_rows = scratch(16 * KEYS), scratch(16 * KEYS)
        self._products = scratch(self._heads * KEYS * 4 * self._lanes)
        self._weights = scratch(self._heads * KEYS * 4)

    def select(self, sequence: Value, token: Value, position: Value, ahead: Value) -> Value:
        """Returns whether any is seen. The block that is so far `ahead` will be prefetched."""
        operands = self._operands
        bits = operands.read_mask(self._mask, sequence, token, position, KEYS)
        is_seen = bits.differs(HIDDEN)
        # A masked position reads the cell of one that is seen, since its own may hold a NaN.
        seen = select(is_seen, constant(range(KEYS), I16), -1).reduce("smax").to(position.type)
        with when(seen >= 0):
            for index in loop(KEYS):
                own = select((self._mask + index * 2).load(I16).equals(HIDDEN), seen, index)
                for table, offset in (self._rows, own), (self._later_rows, ahead + index):
                    cell = operands.cell(sequence, position + offset)
                    key, value = operands.key_and_value(sequence, 0, cell)
                    (table + index * 16).store(key)
                    (table + index * 16 + 8).store(value)
        return seen >= 0

    def attend(self, sequence: Value, token: Value, partials: Value) -> None:
        kernel, operands = self._kernel, self._operands
        for first in loop(operands.heads, step=self._heads):
            heads, key_head = [first + at for at in range(self._heads)], first // kernel.group
            own = [partials + head * kernel.partial_bytes for head in heads]
            self._multiply([operands.queries.at(sequence, head, token) for head in heads], key_head)
            factors = [self._softmax(at, partial) for at, partial in enumerate(own)]
            self._add_values([partial + 8 * self._lanes for partial in own], factors, key_head)

    def _key_and_value(self, table: Value, index: Value, head: Value) -> tuple[Value, Value]:
        key, value = ((table + index * 16 + at).load(POINTER) for at in (0, 8))
        strides = self._operands.head_strides
        return key + strides[0] * head, value + strides[1] * head

    def _multiply(self, queries: Sequence[Value], key_head: Value) -> None:
        """Leaves a vector for each query and key, whose lanes are still to be summed."""
        kernel, lanes = self._kernel, self._lanes
        for index in loop(KEYS):
            kernel.prefetch(*self._key_and_value(self._later_rows, index, key_head))
            key, _ = self._key_and_value(self._rows, index, key_head)
            sums = [constant(0, F32, lanes)] * len(queries)
            for column in range(0, kernel.key_width, lanes):
                part = kernel.load_cached(key, column, lanes)
                parts = ((query + 4 * column).load(F32, lanes) for query in queries)
                sums = [fma(part, own, total) for own, total in zip(parts, sums, strict=True)]
            for at, total in enumerate(sums):
                (self._products + (index + at * KEYS) * (4 * lanes)).store(total)

    def _softmax(self, at: int, partial: Value) -> Value:
        """Leaves the weights. Returns the factor for what was summed before."""
        kernel, lanes, scores = self._kernel, self._lanes, []
        for first in range(0, KEYS, lanes):
            places = (self._products + (at * KEYS + first + it) * 4 * lanes for it in range(lanes))
            plain = sum_each([place.load(F32, lanes) for place in places]) * kernel.query_factor
            mask = kernel.isa.widen_halves((self._mask + 2 * first).load(I16, lanes))
            scores.append(kernel.masked(kernel.capped(plain), mask))
        before = partial.load(F32, lanes)
        highest = maximum(fold(reduce(maximum, scores), maximum), before)
        factor, weights = exp2(before - highest), [exp2(each - highest) for each in scores]
        for index, each in enumerate(weights):
            (self._weights + 4 * (at * KEYS + index * lanes)).store(each)
        totals = partial + 4 * lanes
        partial.store(highest)
        totals.store(fma(totals.load(F32, lanes), factor, reduce(operator.add, weights)))
        return factor

    def _add_values(self, outputs: Sequence[Value], factors: Sequence[Value], head: Value) -> None:
        kernel, lanes = self._kernel, self._lanes
        span = lanes * (kernel.isa.registers // 2 // len(outputs))
        for first in range(0, kernel.value_width, span):
            columns = range(first, min(first + span, kernel.value_width), lanes)
            sums = [
                [Variable((output + 4 * column).load(F32, lanes) * factor) for column in columns]
                for output, factor in zip(outputs, factors, strict=True)
            ]
            for index in loop(KEYS):
                _, value = self._key_and_value(self._rows, index, head)
                parts = [kernel.load_cached(value, column, lanes) for column in columns]
                for at, own in enumerate(sums):
                    weight = (self._weights + (index + at * KEYS) * 4).load(F32)
                    for total, part in zip(own, parts, strict=True):
                        total.value = fma(part, weight, total.value)
            for output, own in zip(outputs, sums, strict=True):
                for column, total in zip(columns, own, strict=True):
                    (output + 4 * column).store(total.value)

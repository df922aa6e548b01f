"""The product of float32 rows with quantised weights, which are read where they lie.

A panel of weights, a few rows by one chunk of columns, is unpacked into the first cache with a row
in each lane. Every row of the input is then multiplied by it. So no second copy is needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from gateway_kernels.arithmetic import CHUNK, Arithmetic, Dot
from gateway_kernels.calls import Array, Call, Kernel, Shape
from gateway_kernels.formats import Block, Format
from gateway_kernels.routing import SEGMENT_ROWS, Routing, Segment, table_bytes
from gateway_kernels.tracing import (
    CACHE_LINE,
    F32,
    I32,
    Operand,
    Value,
    Variable,
    ceil_divide,
    clear,
    constant,
    copy,
    fma,
    loop,
    maximum,
    minimum,
    scratch,
    when,
    while_,
)

PANEL_VECTORS = 2


@dataclass(frozen=True)
class Matmul(Kernel):
    """Its arrays, of which the last is only for a mixture of experts:

    - out: (tokens, slots, outputs), float32
    - weights: (experts, outputs, a row's blocks)
    - inputs: (tokens, slots or 1, columns), float32
    - ids: (tokens, slots), int32, each slot's expert
    """

    format: Format
    has_experts: bool = False

    def takes(self, outputs: int, columns: int) -> bool:
        return outputs >= PANEL_VECTORS * self.isa.lanes and columns % self.format.block_values == 0

    def workspace_bytes(self, shapes: Sequence[Shape], threads: int) -> int:
        (_, tokens, slots, _), (_, experts, _, _), (*_, columns) = shapes[:3]
        records = tokens * slots * -(-columns // CHUNK)
        size = Arithmetic(self.isa, self.format).record_bytes
        return table_bytes(tokens * slots, experts) + records * size

    def compute(self, call: Call) -> None:
        out, weights, inputs, *ids = call.arrays(3 + self.has_experts)
        arithmetic = Arithmetic(self.isa, self.format)
        routing = Routing(call.workspace, out.shape[1] * out.shape[2], weights.shape[1])
        for _ in call.tasks(1):
            routing.sort(out, inputs, ids[0] if ids else None)

        product = Tiles(arithmetic, routing, weights, inputs.shape[3])
        for task in call.tasks(ceil_divide(routing.rows(), 4)):
            for row in loop(minimum(task * 4 + 4, routing.rows()), start=task * 4):
                product.quantize(row)

        # Memory is read fastest in long runs, but the threads must also finish together.
        outputs, segments = out.shape[3], maximum(routing.segments(), 1)
        panels = ceil_divide(outputs, product.panel_rows)
        longest = ceil_divide(segments * SEGMENT_ROWS * 2, maximum(routing.rows(), 1))
        run = minimum(ceil_divide(panels * segments, call.threads * 4), longest)
        runs = ceil_divide(panels, run)
        for task in call.tasks(routing.segments() * runs):
            segment, first = routing.segment(task // runs), task % runs * run
            for panel in loop(minimum(first + run, panels), start=first):
                # The last panel may overlap the one before it, and write the same results again.
                product.multiply(
                    segment, minimum(panel * product.panel_rows, outputs - product.panel_rows)
                )


class Prefetcher:
    """Spreads the fetching of the next panel evenly over the work on this one."""

    def __init__(self, start: Value, size: Value, steps: Value) -> None:
        self._start, self._step = start, ceil_divide(size * 256, steps)
        self._due, self._fetched = Variable(0), Variable(0)

    def advance(self, steps: int = 1) -> None:
        self._due.value += self._step * steps
        with while_(lambda: self._fetched.value < self._due.value >> 8):
            (self._start + self._fetched.value).prefetch()
            self._fetched.value += CACHE_LINE


class Tiles:
    def __init__(
        self, arithmetic: Arithmetic, routing: Routing, weights: Array, columns: Value
    ) -> None:
        self._arithmetic, self._routing, self._weights = arithmetic, routing, weights
        self._format, self._lanes = arithmetic.format, arithmetic.isa.lanes
        self._blocks = columns // self._format.block_values
        self._chunks = ceil_divide(columns, CHUNK)
        self._chunk_blocks = CHUNK // self._format.block_values
        self._block_groups = self._format.block_values // self._format.group_values
        self._tile_rows = 6 if arithmetic.isa.registers == 32 else 4
        self.panel_rows = PANEL_VECTORS * self._lanes
        self._line = 4 * self.panel_rows  # In bytes: one word, or one float, for each of its rows.
        # For each group: its words, its scales and its offsets.
        self._group_bytes = (arithmetic.group_words + 2) * self._line
        self._panel = scratch(CHUNK // self._format.group_values * self._group_bytes)
        self._totals = scratch(SEGMENT_ROWS * self._line)

    def quantize(self, row: Value) -> None:
        for chunk in loop(self._chunks):
            source = self._routing.input_of(row) + chunk * (4 * CHUNK)
            self._arithmetic.quantize(source, self._record(chunk, row), self._blocks_in(chunk))

    def multiply(self, segment: Segment, output: Value) -> None:
        """By the panels whose first row is `output`."""
        first, stride = self._weights.at(0, segment.expert, output), self._weights.strides[2]
        tiles = ceil_divide(segment.rows, self._tile_rows)
        steps = self._blocks * self._block_groups * (tiles + PANEL_VECTORS)
        size = stride * self.panel_rows
        prefetcher = Prefetcher(first + size, size, steps)
        clear(self._totals, segment.rows * self._line)
        for chunk in loop(self._chunks):
            blocks = self._blocks_in(chunk)
            start = first + chunk * (self._chunk_blocks * self._format.block_bytes)
            self._unpack(start, blocks, prefetcher)
            for row in loop(segment.rows, step=self._tile_rows):
                records = self._record(chunk, segment.first + row)
                left = minimum(segment.rows - row, self._tile_rows)
                for rows in range(self._tile_rows, 0, -1):
                    with when(left.equals(rows)):
                        totals = self._totals + row * self._line
                        self._multiply_tile(records, rows, blocks, totals, prefetcher)
        for row in loop(segment.rows):
            target = self._routing.output_of(segment.first + row) + output * 4
            copy(target, self._totals + row * self._line, self._line)

    def _unpack(self, start: Value, blocks: Value, prefetcher: Prefetcher) -> None:
        form, stride, lanes = self._format, self._weights.strides[2], self._lanes
        for vector in loop(PANEL_VECTORS):
            for block in loop(blocks):
                first = start + vector * lanes * stride + block * form.block_bytes
                rows = [first + stride * lane for lane in range(lanes)]
                groups = form.decode(Block(self._arithmetic.isa, rows, form.block_bytes))
                for at, group in enumerate(map(self._arithmetic.adapt, groups)):
                    index = block * self._block_groups + at
                    for line, value in enumerate([*group.words, group.scale, group.offset]):
                        if value is not None:
                            self._place(index, line, vector).store(value)
                    prefetcher.advance()

    def _multiply_tile(
        self, records: Value, rows: int, blocks: Value, totals: Value, prefetcher: Prefetcher
    ) -> None:
        """So few rows of the input that their sums stay in registers."""
        arithmetic, lanes, words = self._arithmetic, self._lanes, self._arithmetic.group_words
        inputs = [records + row * arithmetic.record_bytes for row in range(rows)]
        vectors = range(PANEL_VECTORS)
        cells = [(row, vector) for row in range(rows) for vector in vectors]
        has_one_scale = self._chunk_blocks == 1
        sums = {cell: Variable(constant(0, F32, lanes)) for cell in cells}
        for group in loop(blocks * self._block_groups):
            prefetcher.advance()
            dots = {cell: Dot(arithmetic) for cell in cells}
            for word in range(words):
                weights = [self._place(group, word, each).load(I32, lanes) for each in vectors]
                for row, record in enumerate(inputs):
                    values = (record + group * (4 * words) + 4 * word).load(I32).splat(lanes)
                    for vector in vectors:
                        dots[row, vector].add(weights[vector], values)
            for row, vector in cells:
                scale = self._place(group, words, vector).load(F32, lanes)
                if not has_one_scale:
                    scale *= (inputs[row] + arithmetic.scales_at + group * 4).load(F32)
                total = fma(dots[row, vector].total(), scale, sums[row, vector].value)
                if not arithmetic.in_shorts:
                    offset = self._place(group, words + 1, vector).load(F32, lanes)
                    total = fma(
                        offset, (inputs[row] + arithmetic.sums_at + group * 4).load(F32), total
                    )
                sums[row, vector].value = total
        for row, vector in cells:
            factor = (inputs[row] + arithmetic.scales_at).load(F32) if has_one_scale else 1.0
            place = totals + row * self._line + 4 * lanes * vector
            place.store(fma(sums[row, vector].value, factor, place.load(F32, lanes)))

    def _place(self, group: Value, line: int, vector: Operand) -> Value:
        return (
            self._panel + group * self._group_bytes + line * self._line + vector * (4 * self._lanes)
        )

    def _record(self, chunk: Value, row: Value) -> Value:
        index = chunk * self._routing.rows() + row
        return self._routing.end + index * self._arithmetic.record_bytes

    def _blocks_in(self, chunk: Value) -> Value:
        if self._chunk_blocks == 1:
            return constant(1)
        return minimum(self._blocks - chunk * self._chunk_blocks, self._chunk_blocks)

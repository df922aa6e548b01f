"""Runs our kernels and llama.cpp's on the same operands. It checks ours, and times both."""

import ctypes
import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from gateway_kernels import jit
from gateway_llama_cpp.accelerator import ggml
from gateway_llama_cpp.accelerator.callback import Callback
from gateway_llama_cpp.accelerator.nodes import kernel_for

ROWS = (1, 2, 3, 4, 8, 32)
COLUMNS = 2048
WEIGHT_BYTES = 2**26  # A model's weights come from memory, and not from the processor's caches.
DECODE_TOKENS, PREFILL_TOKENS = 1, 96
ROUNDS = 4
# As a share of the largest result. The two sides round their operands differently.
LARGEST_DIFFERENCE = 0.02


class Times(NamedTuple):
    """In seconds. A side that is absent, or wrong, takes for ever."""

    ours: float
    plain: float
    repacked: float = math.inf


def product_times(kind: int, threads: int) -> dict[int, Times]:
    """For weights of one of ggml's types, by the number of rows."""
    times = _remembered(_time_products, kind, threads)
    return dict(zip(ROWS, times, strict=True))


def attention_times(threads: int) -> dict[int, Times]:
    """By the number of tokens."""
    times = _remembered(_time_attention, threads)
    return dict(zip((DECODE_TOKENS, PREFILL_TOKENS), times, strict=True))


@cache
def _remembered(measure: Callable[..., list[Times]], *arguments: int) -> list[Times]:
    name = repr((measure.__name__, arguments, llama.__version__, llama.llama_print_system_info()))
    if stored := jit.recall(name):
        return [Times(*each) for each in json.loads(stored)]
    times = measure(*arguments)
    jit.remember(name, json.dumps(times).encode())
    return times


def _time_products(kind: int, threads: int) -> list[Times]:
    random = np.random.default_rng(0)
    row_bytes = COLUMNS // ggml.block_size(kind) * ggml.type_size(kind)
    values, some = (
        random.standard_normal((61, COLUMNS), np.float32),
        np.empty((61, row_bytes), "u1"),
    )
    ggml.quantize(kind, values.ctypes.data, some.ctypes.data, 0, *values.shape, None)
    stored = np.resize(some, (WEIGHT_BYTES // row_bytes // 64 * 64, row_bytes))
    with Comparison(threads) as comparison:
        shape = len(stored), COLUMNS
        plain = comparison.tensor(kind, shape, stored)
        copies = [plain, plain, *comparison.repacked(kind, shape, stored)]
        times = []
        for rows in ROWS:
            inputs = comparison.tensor(ggml.F32, (rows, COLUMNS), values[:rows])
            times.append(comparison.time([(ggml.mul_mat, each, inputs) for each in copies]))
        return times


def _time_attention(threads: int) -> list[Times]:
    random, width, key_heads, cells = np.random.default_rng(0), 128, 8, 2048
    with Comparison(threads) as comparison:

        def by_head(kind: int, tokens: int, heads: int) -> Any:
            values = random.standard_normal((tokens, heads, width), np.float32)
            stored = values.astype(np.float16 if kind == ggml.F16 else np.float32)
            tensor = comparison.tensor(kind, values.shape, stored)
            return ggml.permute(comparison.context(), tensor, 0, 2, 1, 3)

        keys, values = (by_head(ggml.F16, cells, key_heads) for _ in range(2))
        order = comparison.tensor(ggml.I32, (cells,), np.arange(cells, dtype=np.int32))
        times = []
        for tokens in DECODE_TOKENS, PREFILL_TOKENS:
            hidden = np.triu(np.full((tokens, cells), -np.inf, np.float16), cells - tokens + 1)
            mask = comparison.tensor(ggml.F16, hidden.shape, hidden)
            queries = by_head(ggml.F32, tokens, 2 * key_heads)
            node = ggml.flash_attention, queries, keys, values, mask, order, width**-0.5, 0, 0
            times.append(comparison.time([node, node]))
        return times


class Comparison(ExitStack):
    """Owns ggml's objects until it is left."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self._device = ggml.device_by_type(ggml.CPU_DEVICE)
        self._backend = ggml.new_backend(self._device, None)
        self.callback(ggml.free_backend, self._backend)
        ggml.set_threads(self._backend, threads)
        self._ours = Callback(partial(kernel_for, threads=threads))

    def context(self) -> int:
        context: int = ggml.init(ggml.ContextParameters(2**18, None, True))
        self.callback(ggml.free, context)
        return context

    def tensor(self, kind: int, shape: Sequence[int], content: NDArray[Any]) -> Any:
        return _filled(self._empty(kind, shape, ggml.plain_buffer_type()), content)

    def repacked(self, kind: int, shape: Sequence[int], content: NDArray[Any]) -> list[Any]:
        """The copy that llama.cpp would make of these weights, if it would make one."""
        for buffer_type in ggml.repacking_buffer_types():
            weights, context = self._empty(kind, shape, buffer_type), self.context()
            inputs = ggml.new_tensor(context, ggml.F32, shape[-1], 512, 1, 1)
            if ggml.supports(self._device, ggml.mul_mat(context, weights, inputs)):
                return [_filled(weights, content)]
        return []

    def time(self, sides: Sequence[Sequence[Any]]) -> Times:
        """Each side is a function that makes a node, and its arguments. The first becomes ours."""
        graphs, nodes = [], []
        for make, *arguments in sides:
            context = self.context()
            nodes.append(make(context, *arguments))
            graphs.append(ggml.new_graph(context))
            ggml.build_graph(graphs[-1], nodes[-1])
            self._allocate(context, ggml.plain_buffer_type())
        self._ours.take_over(nodes[0])
        seconds = np.min([list(map(self._run, graphs)) for _ in range(ROUNDS)], 0).tolist()
        ours, theirs = map(_result, nodes[:2])
        is_close = np.abs(ours - theirs).max() <= LARGEST_DIFFERENCE * np.abs(theirs).max()
        is_right = is_close and nodes[0].contents.op == ggml.CUSTOM
        return Times(seconds[0] if is_right else math.inf, *seconds[1:])

    def _run(self, graph: int) -> float:
        began = time.perf_counter()
        if status := ggml.compute(self._backend, graph):
            raise RuntimeError(f"ggml failed a graph with status {status}")
        return time.perf_counter() - began

    def _empty(self, kind: int, shape: Sequence[int], buffer_type: int) -> Any:
        context = self.context()
        tensor = ggml.new_tensor(context, kind, *[*shape[::-1], 1, 1, 1][:4])
        self._allocate(context, buffer_type)
        return tensor

    def _allocate(self, context: int, buffer_type: int) -> None:
        buffer = ggml.allocate(context, buffer_type)
        if not buffer:
            raise MemoryError("ggml has no room to time the kernels")
        self.callback(ggml.free_buffer, buffer)


def _filled(tensor: Any, content: NDArray[Any]) -> Any:
    ggml.set_tensor(tensor, content.ctypes.data, 0, content.nbytes)
    return tensor


def _result(node: Any) -> NDArray[np.float32]:
    size = node.contents.nb[3] * node.contents.ne[3]
    return np.frombuffer(ctypes.string_at(node.contents.data, size), np.float32)

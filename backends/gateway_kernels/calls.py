"""How a kernel is called: each thread of a team gets the same arrays, and they share out the work.

A call is a list of 64-bit words: the workspace's address, the number of threads, and then, for each
array, its address, its four sizes and its four strides in bytes. An absent array is all zeros.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gateway_kernels.isa import Isa
from gateway_kernels.jit import address_of
from gateway_kernels.tracing import (
    CACHE_LINE,
    I32,
    I64,
    POINTER,
    VOID,
    Operand,
    Type,
    Value,
    Variable,
    call,
    while_,
)

Shape: TypeAlias = Sequence[int]
Team: TypeAlias = Callable[[int, int, int], object]
"""Calls the function at an address, with another as its argument, on so many threads at once."""

HEAD_WORDS, ARRAY_WORDS, DIMENSIONS = 2, 9, 4
COUNTER_BYTES = 8 * CACHE_LINE
"""The workspace starts with the team's counters, which must be zero before each call."""


class Array:
    def __init__(self, words: Value) -> None:
        self.data = words.load(POINTER)
        numbers = [(words + 8 * at).load(I64) for at in range(1, ARRAY_WORDS)]
        self.shape, self.strides = numbers[:DIMENSIONS], numbers[DIMENSIONS:]

    def at(self, *indexes: Operand) -> Value:
        """The address of an element. Indexes that are left off the end are 0."""
        address = self.data
        for stride, index in zip(self.strides, indexes, strict=False):
            address += stride * index
        return address


class Call:
    """One thread's view of a call, while the kernel is traced."""

    def __init__(self, words: Value) -> None:
        self._words, self._counter = words, words.load(POINTER)
        self.workspace = self._counter + COUNTER_BYTES
        self.threads = (words + 8).load(I64)

    def arrays(self, count: int) -> list[Array]:
        return [Array(self._words + 8 * (HEAD_WORDS + ARRAY_WORDS * at)) for at in range(count)]

    def tasks(self, count: Operand) -> Iterator[Value]:
        """A loop whose turns go to whichever thread is free. It ends when all are done."""
        taken, done = self._counter, self._counter + CACHE_LINE
        self._counter += 2 * CACHE_LINE
        task = Variable(taken.add_atomic(1))
        with while_(lambda: task.value < count):
            yield task.value
            done.add_atomic(1)
            task.value = taken.add_atomic(1)
        with while_(lambda: done.load_atomic() < count):
            call("sched_yield", I32)


@dataclass(frozen=True)
class Kernel(ABC):
    """Its first array is the output. No result depends on which thread computed it."""

    result: ClassVar[Type] = VOID
    arguments: ClassVar[Sequence[Type]] = (POINTER,)
    isa: Isa

    def emit(self, words: Value) -> None:
        self.compute(Call(words))

    @abstractmethod
    def compute(self, call: Call) -> None:
        """Traces the kernel."""

    @abstractmethod
    def workspace_bytes(self, shapes: Sequence[Shape], threads: int) -> int:
        """Beyond the counters, for arrays of these four-dimensional shapes."""


def on_this_thread(function: int, argument: int, threads: int) -> None:
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)


def run(
    kernel: Kernel,
    arrays: Sequence[NDArray[Any] | None],
    threads: int = 1,
    team: Team = on_this_thread,
) -> None:
    """The last dimension of each array is contiguous. Missing dimensions are put in front."""
    words, shapes = [0, threads], []
    for array in arrays:
        if array is None:
            address, shape, strides = 0, (0,) * DIMENSIONS, (0,) * DIMENSIONS
        else:
            missing = DIMENSIONS - array.ndim
            address = array.ctypes.data
            shape, strides = (1,) * missing + array.shape, (0,) * missing + array.strides
        words += (address, *shape, *strides)
        shapes.append(shape)
    workspace = new_workspace(kernel.workspace_bytes(shapes, threads))
    words[0] = workspace.ctypes.data
    argument = (ctypes.c_int64 * len(words))(*words)
    team(address_of(kernel), ctypes.addressof(argument), threads)


def new_workspace(size: int) -> NDArray[np.uint8]:
    """Pages that no kernel touches take no memory."""
    memory = np.empty(COUNTER_BYTES + size + CACHE_LINE, np.uint8)
    aligned = memory[-memory.ctypes.data % CACHE_LINE :]
    aligned[:COUNTER_BYTES] = 0
    return aligned

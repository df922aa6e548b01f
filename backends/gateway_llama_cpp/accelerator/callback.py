"""The compiled functions that llama.cpp calls: one takes a node over, and one computes it."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from gateway_kernels.calls import (
    ARRAY_WORDS,
    COUNTER_BYTES,
    DIMENSIONS,
    HEAD_WORDS,
    Kernel,
    new_workspace,
)
from gateway_kernels.isa import Isa, best_isa
from gateway_kernels.jit import address_of
from gateway_kernels.tracing import (
    CACHE_LINE,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Type,
    Value,
    Variable,
    call,
    clear,
    constant,
    loop,
    scratch,
    when,
)
from gateway_llama_cpp.accelerator import ggml
from gateway_llama_cpp.accelerator.ggml import CustomParameters, Tensor
from gateway_llama_cpp.native import logger

WORKSPACE_BYTES = 2**28
MEMO_BITS = 12
HASH_MULTIPLIER = 0x5851F42D4C957F2D
# The last of the counters' lines. Kernels use the others.
FINISHED_THREADS_AT = COUNTER_BYTES - CACHE_LINE

Decide = ctypes.CFUNCTYPE(None, ggml.TENSOR, ctypes.POINTER(ctypes.c_void_p))


class State(ctypes.Structure):
    _fields_ = (
        ("decide", Decide),
        ("compute", ctypes.c_void_p),
        ("workspace", ctypes.c_void_p),
        ("memo", ctypes.c_uint64 * 2 * 2**MEMO_BITS),  # A node's hash, and its kernel or 0.
    )


class Callback:
    """For one context's `cb_eval` and `cb_eval_user_data`. Keep it for as long as the context."""

    def __init__(self, choose: Callable[[Tensor], Kernel | None]) -> None:
        """`choose` may look at a node's parameters, and at its tensors' types and shapes."""

        def decide(
            node: "ctypes._Pointer[Tensor]", answer: "ctypes._Pointer[ctypes.c_void_p]"
        ) -> None:
            try:
                if kernel := choose(node.contents):
                    answer[0] = address_of(kernel)
            except Exception:  # Nothing has changed yet, so llama.cpp computes the node.
                logger.exception("No CPU kernel could be made for %s", node.contents.name)

        self._workspace = new_workspace(WORKSPACE_BYTES)
        compute = address_of(Compute(best_isa()))
        self._state = State(Decide(decide), compute, self._workspace.ctypes.data)
        self.function = address_of(TakeOver(best_isa()))
        self.user_data = ctypes.addressof(self._state)

    def take_over(self, node: "ctypes._Pointer[Tensor]") -> None:
        kind = ctypes.CFUNCTYPE(ctypes.c_bool, ggml.TENSOR, ctypes.c_bool, ctypes.c_void_p)
        kind(self.function)(node, True, self.user_data)


@dataclass(frozen=True)
class TakeOver:
    """It always answers that it need not see the node's result, so that no graph is split."""

    result: ClassVar[Type] = I8
    arguments: ClassVar[Sequence[Type]] = (POINTER, I8, POINTER)
    isa: Isa

    def emit(self, node: Value, _: Value, state: Value) -> Value:
        op = (node + Tensor.op.offset).load(I32)
        is_product = op.equals(ggml.MUL_MAT) | op.equals(ggml.MUL_MAT_ID)
        with when(is_product | op.equals(ggml.FLASH_ATTN_EXT)):
            key = _hash_of(node)
            entry = state + State.memo.offset + (key >> 64 - MEMO_BITS) * 16
            with when(entry.load(I64).differs(key)):
                entry.store(key)
                (entry + 8).store(0)
                call((state + State.decide.offset).load(POINTER), VOID, node, entry + 8)
            kernel = (entry + 8).load(I64)
            with when(kernel.differs(0)):
                (node + Tensor.op.offset).store(constant(ggml.CUSTOM, I32))
                for field, value in (
                    (CustomParameters.function, (state + State.compute.offset).load(POINTER)),
                    (CustomParameters.threads, constant(ggml.EVERY_THREAD, I32)),
                    (CustomParameters.workspace, (state + State.workspace.offset).load(POINTER)),
                    (CustomParameters.kernel, kernel),
                ):
                    (node + Tensor.op_params.offset + field.offset).store(value)
        return constant(0, I8)


@dataclass(frozen=True)
class Compute:
    """Each of ggml's threads describes the node and its sources as arrays, and calls the kernel."""

    result: ClassVar[Type] = VOID
    arguments: ClassVar[Sequence[Type]] = (POINTER, I32, I32, POINTER)
    isa: Isa

    def emit(self, node: Value, _: Value, threads: Value, workspace: Value) -> None:
        words = scratch(8 * (HEAD_WORDS + ARRAY_WORDS * (1 + ggml.SOURCES)))
        words.store(workspace)
        (words + 8).store(threads.to(I64))
        _describe(node, words + 8 * HEAD_WORDS)
        for index in loop(ggml.SOURCES):
            array = words + (index * ARRAY_WORDS + HEAD_WORDS + ARRAY_WORDS) * 8
            clear(array, 8 * ARRAY_WORDS)
            source = node + Tensor.src.offset + index * 8
            with when(source.load(I64).differs(0)):
                _describe(source.load(POINTER), array)
        kernel = node + Tensor.op_params.offset + CustomParameters.kernel.offset
        call(kernel.load(POINTER), VOID, words)
        # ggml's threads wait for each other before the next node.
        with when((workspace + FINISHED_THREADS_AT).add_atomic(1).equals(threads.to(I64) - 1)):
            clear(workspace, COUNTER_BYTES)


def _describe(tensor: Value, array: Value) -> None:
    """ggml lists dimensions in the opposite order."""
    array.store((tensor + Tensor.data.offset).load(POINTER))
    for at, field in enumerate((Tensor.ne, Tensor.nb)):
        numbers = (tensor + field.offset).load(I64, DIMENSIONS)
        (array + 8 * (1 + at * DIMENSIONS)).store(numbers.shuffle(range(DIMENSIONS)[::-1]))


def _hash_of(node: Value) -> Value:
    key = Variable(1)

    def add(word: Value) -> None:
        mixed = (key.value ^ word.to(I64)) * HASH_MULTIPLIER
        key.value = mixed ^ mixed >> 32

    def add_words(start: Value, size: int) -> None:
        for at in range(0, size, 8):
            add((start + at).load(I64))

    def add_tensor(tensor: Value) -> None:
        add((tensor + Tensor.type.offset).load(I32))
        add((tensor + Tensor.op.offset).load(I32))
        add((tensor + Tensor.extra.offset).load(I64))
        for field in Tensor.ne, Tensor.nb:
            add_words(tensor + field.offset, field.size)

    add_tensor(node)
    add_words(node + Tensor.op_params.offset, Tensor.op_params.size)
    for index in loop(ggml.SOURCES):
        source = node + Tensor.src.offset + index * 8
        with when(source.load(I64).differs(0)):
            add(index)
            add_tensor(source.load(POINTER))
    return key.value

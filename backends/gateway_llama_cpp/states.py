"""Copies a sequence's state out of a llama.cpp context, and back into it."""

import ctypes
from typing import Any

import llama_cpp as llama
import numpy as np

from gateway_llama_cpp.native import take_errors

# A partial state has only the recurrent layers, or the window.
WHOLE, PARTIAL = 0, 1


def state_size(context: Any, sequence: int, flags: int) -> int:
    return int(llama.llama_state_seq_get_size_ext(context, sequence, flags))


def get_state(context: Any, sequence: int, flags: int, trailer: bytes = b"") -> memoryview:
    size = state_size(context, sequence, flags)
    state = np.empty(size + len(trailer), np.uint8).data
    if not llama.llama_state_seq_get_data_ext(context, _pointer(state), size, sequence, flags):
        raise RuntimeError(f"llama.cpp cannot save a sequence: {take_errors()}")
    state[size:] = trailer
    return state


def set_state(context: Any, sequence: int, flags: int, state: memoryview) -> None:
    size = state.nbytes
    if llama.llama_state_seq_set_data_ext(context, _pointer(state), size, sequence, flags) != size:
        raise RuntimeError(f"llama.cpp cannot restore a sequence: {take_errors()}")


def _pointer(state: memoryview) -> Any:
    return np.frombuffer(state, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))

"""The memory that ggml's devices have free. The binding lacks these calls."""

import ctypes

from llama_cpp._ggml import libggml

DISCRETE = 1
GPUS, INTEGRATED_GPUS = (DISCRETE, 2), (2,)  # ggml's kinds of device.


def free_memory(kinds: tuple[int, ...]) -> list[int]:
    """In bytes, for each device of these kinds. llama.cpp uses an integrated GPU only by itself."""
    libggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    indexes = map(ctypes.c_size_t, range(libggml.ggml_backend_dev_count()))
    handles = (ctypes.c_void_p(libggml.ggml_backend_dev_get(index)) for index in indexes)
    every = [(libggml.ggml_backend_dev_type(device), device) for device in handles]
    has_discrete, found = any(kind == DISCRETE for kind, _ in every), []
    for kind, device in every:
        if kind in kinds and not (has_discrete and kind in INTEGRATED_GPUS):
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            libggml.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
            found.append(free.value)
    return found

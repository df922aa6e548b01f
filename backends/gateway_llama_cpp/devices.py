"""The memory that ggml's devices have free. The binding lacks these calls."""

import ctypes

from llama_cpp._ggml import libggml

GPUS, INTEGRATED_GPUS = (1, 2), (2,)  # ggml's kinds of device.


def free_memory(kinds: tuple[int, ...]) -> list[int]:
    """In bytes, for each device of these kinds."""
    libggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    found = []
    for index in range(libggml.ggml_backend_dev_count()):
        device = ctypes.c_void_p(libggml.ggml_backend_dev_get(ctypes.c_size_t(index)))
        if libggml.ggml_backend_dev_type(device) in kinds:
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            libggml.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
            found.append(free.value)
    return found

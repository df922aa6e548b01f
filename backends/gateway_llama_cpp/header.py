"""What a GGUF holds, before it is loaded. The binding lacks these calls, and `gguf` is slow."""

import ctypes
from pathlib import Path

from llama_cpp._ggml import libggml

from gateway_llama_cpp.ready_made import parts_of

# llama.cpp aborts on a head that it has no graph for. These share the one that has been run.
WITH_A_HEAD = ("qwen35", "qwen35moe", "qwen3next")


class Parameters(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


def has_mtp_head(path: Path) -> bool:
    libggml.gguf_init_from_file.restype = ctypes.c_void_p
    libggml.gguf_get_tensor_name.restype = ctypes.c_char_p
    names: list[bytes] = []
    for number, part in enumerate(parts_of(path.name)):
        handle = libggml.gguf_init_from_file(bytes(path.with_name(part)), Parameters(no_alloc=True))
        if not (header := ctypes.c_void_p(handle)):
            return False  # Loading it will say why.
        try:
            keys = (f"{each}.nextn_predict_layers".encode() for each in WITH_A_HEAD)
            if not number and all(libggml.gguf_find_key(header, key) < 0 for key in keys):
                return False
            indexes = map(ctypes.c_int64, range(libggml.gguf_get_n_tensors(header)))
            names += [libggml.gguf_get_tensor_name(header, index) for index in indexes]
        finally:
            libggml.gguf_free(header)
    return sum(name.endswith(b".nextn.eh_proj.weight") for name in names) == 1

"""What a GGUF holds, before it is loaded. The binding lacks these calls, and `gguf` is slow."""

import ctypes
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from llama_cpp._ggml import libggml

from gateway_common.gguf_names import parts_of
from gateway_llama_cpp import native  # noqa: F401  (It takes over the log of the reader.)

# llama.cpp aborts on a head that it has no graph for. These share the one that has been run.
WITH_A_HEAD = ("qwen35", "qwen35moe", "qwen3next")
STRING, ARRAY = 8, 9
RANK = 4  # A pooling type.
WHOLE_NUMBERS = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 7: "u1", 10: "u8", 11: "i8"}


class Parameters(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


@dataclass
class Header:
    """It is empty for a file that is damaged. Loading that will say why."""

    architecture: str = ""
    kind: str = "model"
    """Or such as `adapter`, `mmproj` or `imatrix`."""
    numbers: dict[str, list[int]] = field(default_factory=dict)
    """The architecture's whole numbers, by their keys without its name. Most have one."""
    tensor_bytes: dict[str, int] = field(default_factory=dict)
    tensor_types: dict[str, int] = field(default_factory=dict)
    """ggml's numbers for them."""
    has_chat_template: bool = False
    is_cut_short: bool = False

    @classmethod
    def of(cls, path: Path) -> Self:
        header = cls()
        libggml.gguf_init_from_file.restype = ctypes.c_void_p
        for part in parts_of(path.name):
            handle = libggml.gguf_init_from_file(bytes(path.with_name(part)), Parameters(True))
            if not (file := ctypes.c_void_p(handle)):
                return cls()
            try:
                header._read(file, path.with_name(part).stat().st_size)
            finally:
                libggml.gguf_free(file)
        return header

    @property
    def is_a_model(self) -> bool:
        """A file with only an MTP head lacks the first block."""
        has_a_body = any(name.startswith(("blk.0.", "enc.blk.0.")) for name in self.tensor_bytes)
        return self.kind == "model" and has_a_body and not self.architecture.endswith("assistant")

    @property
    def embeds(self) -> bool:
        return bool(self.number("pooling_type")) or not self.number("attention.causal", default=1)

    @property
    def reranks(self) -> bool:
        """llama.cpp's converter names no pooling for most, and leaves that to a flag."""
        if "pooling_type" in self.numbers:
            return self.number("pooling_type") == RANK
        return self.embeds and bool({"cls.weight", "cls.output.weight"} & self.tensor_bytes.keys())

    @property
    def has_mtp_head(self) -> bool:
        heads = sum(name.endswith(".nextn.eh_proj.weight") for name in self.tensor_bytes)
        return (
            self.architecture in WITH_A_HEAD and heads == self.number("nextn_predict_layers") == 1
        )

    def number(self, key: str, block: int = 0, default: int = 0) -> int:
        values = self.numbers.get(key) or [default]
        return values[min(block, len(values) - 1)]

    def _read(self, file: ctypes.c_void_p, file_bytes: int) -> None:
        def get(what: str, index: int, result: Any = ctypes.c_int) -> Any:
            kind = ctypes.CFUNCTYPE(result, ctypes.c_void_p, ctypes.c_int64)
            return kind((f"gguf_get_{what}", libggml))(file, index)

        def text(what: str, index: int) -> str:
            return str(get(what, index, ctypes.c_char_p).decode(errors="replace"))

        def string(key: bytes) -> str:
            at = libggml.gguf_find_key(file, key)
            return text("val_str", at) if at >= 0 and get("kv_type", at) == STRING else ""

        # Only the first part of a split file has these.
        self.architecture = string(b"general.architecture") or self.architecture
        self.kind = string(b"general.type") or self.kind
        self.has_chat_template |= "{" in string(b"tokenizer.chat_template")
        for at in range(libggml.gguf_get_n_kv(file)):
            owner, _, key = text("key", at).partition(".")
            is_array = get("kv_type", at) == ARRAY
            dtype = WHOLE_NUMBERS.get(get("arr_type" if is_array else "kv_type", at))
            if owner == self.architecture and dtype:
                size = np.dtype(dtype).itemsize * (
                    get("arr_n", at, ctypes.c_size_t) if is_array else 1
                )
                data = get("arr_data" if is_array else "val_data", at, ctypes.c_void_p)
                self.numbers[key] = np.frombuffer(ctypes.string_at(data, size), dtype).tolist()
        start = get("data_offset", 0, ctypes.c_size_t)
        for at in range(libggml.gguf_get_n_tensors(file)):
            name = text("tensor_name", at)
            self.tensor_bytes[name] = get("tensor_size", at, ctypes.c_size_t)
            self.tensor_types[name] = get("tensor_type", at)
            end = start + get("tensor_offset", at, ctypes.c_size_t) + self.tensor_bytes[name]
            self.is_cut_short |= end > file_bytes

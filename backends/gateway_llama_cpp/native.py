"""Starts llama.cpp, takes over its log, and wraps the calls that fill buffers."""

import ctypes
import logging
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llama_cpp as llama

from gateway import StartupError
from gateway_common.cores import usable_cores

logger = logging.getLogger("gateway.llama_cpp")

GGML_LOG_LEVEL_ERROR = 4
_recent_errors: deque[str] = deque(maxlen=3)


def _log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    if level == GGML_LOG_LEVEL_ERROR:
        _recent_errors.append(line)
    logger.debug("%s", line)


log_callback = llama.llama_log_callback(_log)
llama.llama_log_set(log_callback, ctypes.c_void_p())
llama.llama_backend_init()


def describe_build() -> str:
    features = re.findall(r"(\w+) = 1", llama.llama_print_system_info().decode())
    gpu = "a GPU" if llama.llama_supports_gpu_offload() else "no GPU in this build, or none found"
    cpu = f"{usable_cores()} CPU cores ({' '.join(features)})"
    return f"llama-cpp-python {llama.__version__}: {cpu}; {gpu}"


def take_errors() -> str:
    """What llama.cpp last complained of. Its functions return only a null or a number."""
    errors = "; ".join(_recent_errors)
    _recent_errors.clear()
    return errors or "it gave no reason"


@contextmanager
def owned(handle: Any, free: Any, failure: str) -> Iterator[Any]:
    """Checks a handle that llama.cpp has just returned, and frees it on leaving."""
    if not handle:
        raise StartupError(f"{failure}: {take_errors()}")
    try:
        yield handle
    finally:
        free(handle)


def metadata(model: llama.llama_model_p, key: str) -> str | None:
    size = llama.llama_model_meta_val_str(model, key.encode(), b"", 0)
    if size < 0:
        return None
    buffer: Any = ctypes.create_string_buffer(size + 1)
    llama.llama_model_meta_val_str(model, key.encode(), buffer, size + 1)
    return str(buffer.value.decode())

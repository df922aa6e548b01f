"""Hands freed memory back to the system."""

import ctypes
import gc
from contextlib import suppress


def return_memory() -> None:
    gc.collect()
    with suppress(AttributeError):  # Only glibc has this, and only glibc needs it.
        ctypes.CDLL(None).malloc_trim(0)

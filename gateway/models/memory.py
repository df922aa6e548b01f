"""Hands freed memory back to the system."""

import ctypes
import gc
import traceback
from contextlib import suppress


def forget_locals(error: BaseException | None) -> None:
    """The frames of a load that failed hold all that it had loaded."""
    seen, left = set[int](), [error]
    while left:
        if (error := left.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            traceback.clear_frames(error.__traceback__)
            left += error.__cause__, error.__context__


def return_memory() -> None:
    gc.collect()
    with suppress(AttributeError):  # Only glibc has this, and only glibc needs it.
        ctypes.CDLL(None).malloc_trim(0)

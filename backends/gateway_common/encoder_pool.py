"""Keeps a long text from holding up the short ones, on a tokenizer that takes one at a time."""

import threading
from collections.abc import Callable
from typing import Protocol

LONG_TEXT = 2**14


class Encode(Protocol):
    def __call__(self, text: str, /, *, control: bool) -> list[int]: ...


class EncoderPool:
    """The engine's thread encodes too, for grammars, so its streams would wait along with it."""

    def __init__(self, first: Encode, another: Callable[[], Encode]) -> None:
        self._encoders = {False: first}
        self._another = another
        self._locks = {False: threading.Lock(), True: threading.Lock()}

    def __call__(self, text: str, /, *, control: bool) -> list[int]:
        is_long = len(text) > LONG_TEXT
        with self._locks[is_long]:
            if is_long not in self._encoders:
                self._encoders[is_long] = self._another()
            return self._encoders[is_long](text, control=control)

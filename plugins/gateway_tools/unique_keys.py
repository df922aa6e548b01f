"""Leaves a key's later values out of streamed JSON. No grammar can forbid repeating any key."""

import json
import re

PIECE = re.compile(r'[^"\\{}\[\],]+|.', re.DOTALL)


class UniqueKeys:
    """The first value stays, since the client may have it already."""

    def __init__(self) -> None:
        self._open: list[set[str] | None] = []  # Each object's keys, and None for each list.
        self._held: str | None = None  # From where a member begins to the end of its key.
        self._skips_at: int | None = None  # The depth of the member that is being left out.
        self._in_string = self._is_escaped = False

    def feed(self, text: str) -> str:
        return "".join(map(self._read, PIECE.findall(text)))

    def _read(self, piece: str) -> str:
        if self._is_escaped or (self._in_string and piece != '"'):
            self._is_escaped = piece == "\\" and not self._is_escaped
        elif piece == '"':
            self._in_string = not self._in_string
            if self._held is not None and not self._in_string:
                return self._end_key(self._held + piece)
        elif piece in ",}]" and self._skips_at == len(self._open):
            self._skips_at = None
            return self._read(piece)
        elif piece in "{[":
            self._open.append(set() if piece == "{" else None)
            if piece == "{" and self._skips_at is None:
                self._held = ""
                return piece
        elif piece in "}]":
            self._open.pop()
            piece, self._held = (self._held or "") + piece, None
        elif piece == "," and self._open[-1] is not None and self._skips_at is None:
            self._held = ""
        if self._held is not None:
            self._held += piece
        return piece if self._held is None and self._skips_at is None else ""

    def _end_key(self, held: str) -> str:
        key, keys, self._held = json.loads(held.lstrip(", ")), self._open[-1], None
        assert keys is not None
        if key in keys:
            self._skips_at = len(self._open)
            return ""
        keys.add(key)
        return held

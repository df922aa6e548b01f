"""Follows Markdown's code spans and fences through a text that arrives in pieces."""

import re
from typing import NamedTuple

FENCE = 3
PIECE = re.compile(r"`+|~+|\n|[^`~\n]+")


class Quoting(NamedTuple):
    opening: str = ""
    """The backticks or tildes that began the code in which the text is."""
    run: str = ""
    """Those at the text's end, of which more may follow."""

    @property
    def is_open(self) -> bool:
        return bool(self._after_run())

    def after(self, text: str) -> "Quoting":
        state = self
        for piece in PIECE.findall(text):
            if state.run[:1] == piece[0]:
                state = state._replace(run=state.run + piece)
                continue
            opening = state._after_run()
            if piece == "\n" and len(opening) < FENCE:
                opening = ""
            state = Quoting(opening, piece if piece[0] in "`~" else "")
        return state

    def _after_run(self) -> str:
        if self.opening:
            return "" if self.run.startswith(self.opening) else self.opening
        return self.run if self.run.startswith(("`", "~" * FENCE)) else ""

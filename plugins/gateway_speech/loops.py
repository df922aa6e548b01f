"""Tells when Whisper has begun to repeat itself."""

from collections.abc import Iterable

SHORTEST_REPEAT = 16  # In tokens.


def ends_in_a_loop(tokens: Iterable[int]) -> bool:
    """Whether it ends with a phrase twice in a row, or with a short one many times."""
    text = "".join(map(chr, tokens))
    earlier = text.rfind(text[-SHORTEST_REPEAT:], 0, len(text) - 1)
    if len(text) <= SHORTEST_REPEAT or earlier < 0:
        return False
    period = len(text) - SHORTEST_REPEAT - earlier
    return text.endswith(2 * text[-period:])

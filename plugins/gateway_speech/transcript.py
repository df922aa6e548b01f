"""What was heard in a window, as words and as segments of a subtitle's length."""

import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gateway import Speech, Token
from gateway_speech.languages import WITHOUT_SPACES
from gateway_speech.windows import BELOW_LOUDEST, FRAME, Window, levels

ANNOTATION = re.compile(r"\s*((?<![\w*])(\[[^\]]*\]|\([^)]*\)|\{[^}]*\}|\*[^*]+\*)|[♪♫♬♩]+)")
SENTENCE_END = re.compile(r"(?<!\bMr)(?<!\bMrs)(?<!\bMs)(?<!\bDr)(?<!\bSt)[.!?。！？…][\"'”’]?$")  # noqa: RUF001
LONGEST_SEGMENT, LONGEST_SECONDS, PAUSE_SECONDS = 84, 7.0, 1.0


@dataclass(frozen=True)
class Word:
    tokens: tuple[Token, ...]
    start: float
    end: float

    @property
    def text(self) -> str:
        return text_of(self.tokens)


@dataclass(frozen=True)
class Heard:
    """One window's text."""

    start: float
    language: str
    no_speech: float
    temperature: float
    tokens: tuple[Token, ...]
    words: tuple[Word, ...] = ()
    """Only if their times were asked for."""

    @property
    def text(self) -> str:
        return text_of(self.tokens)


def text_of(tokens: Sequence[Token]) -> str:
    return b"".join(token.bytes for token in tokens).decode(errors="replace")


def mean_logprob(tokens: Sequence[Token]) -> float:
    return sum(token.logprob or 0 for token in tokens) / max(len(tokens), 1)


def compression_ratio(text: str) -> float:
    return len(text.encode()) / len(zlib.compress(text.encode()))


def without_annotations(tokens: Sequence[Token]) -> tuple[Token, ...]:
    """Without notes such as [Music], which nobody said."""
    spelt = b"".join(token.bytes for token in tokens)
    text = spelt.decode(errors="surrogateescape")
    is_note = np.zeros(len(spelt) + 1, bool)
    for found in ANNOTATION.finditer(text):
        start, end = (len(text[:at].encode(errors="surrogateescape")) for at in found.span())
        is_note[start:end] = True
    bounds = np.cumsum([0, *(len(token.bytes) for token in tokens)])
    spans = zip(tokens, pairwise(bounds), strict=True)
    return tuple(token for token, (start, end) in spans if not is_note[start:end].any())


def timed_words(
    tokens: Sequence[Token], starts: Sequence[int], window: Window, language: str
) -> Iterator[Word]:
    """`starts` has each token's first frame, and then the frame after the last."""
    heard = levels(window.samples)
    is_sound = heard > heard.max() - BELOW_LOUDEST
    firsts = [at for at in range(len(tokens)) if not at or _begins_a_word(tokens, at, language)]
    for first, after in pairwise([*firsts, len(tokens)]):
        start, end = starts[first], starts[after]
        # The warp must give a pause to one word or another.
        if len(sounds := np.flatnonzero(is_sound[start:end])):
            start, end = start + int(sounds[0]), start + int(sounds[-1]) + 1
        times = (min(window.start + at * FRAME, window.end) / Speech.RATE for at in (start, end))
        yield Word(tuple(tokens[first:after]), *times)


def segments_of(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    start = 0
    for at, word in enumerate(words, 1):
        if (
            at == len(words)
            or SENTENCE_END.search(word.text)
            or words[at].start - word.end > PAUSE_SECONDS
        ):
            yield from _short_enough(words[start:at])
            start = at


def _short_enough(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """A long one is split near its middle, by preference at a comma or a pause."""
    is_short = sum(len(it.text) for it in words) <= LONGEST_SEGMENT
    if len(words) == 1 or (is_short and words[-1].end - words[0].start <= LONGEST_SECONDS):
        yield words
        return

    def merit(at: int) -> float:
        pause = min(words[at].start - words[at - 1].end, 0.5)
        is_clause = not words[at - 1].text[-1:].isalnum()
        return pause + 0.5 * is_clause - 2 * abs(at / len(words) - 0.5)

    best = max(range(1, len(words)), key=merit)
    yield from _short_enough(words[:best])
    yield from _short_enough(words[best:])


def _begins_a_word(tokens: Sequence[Token], at: int, language: str) -> bool:
    piece = tokens[at].bytes
    if piece[:1].isspace():
        return True
    is_within_a_character = bool(piece) and piece[0] & 0xC0 == 0x80
    if language not in WITHOUT_SPACES or is_within_a_character or piece.isascii():
        return False
    return text_of(tokens[at : at + 3])[:1].isalnum()

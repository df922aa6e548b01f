"""`bad_words`: phrases that the reply's text never has, however it is tokenised."""

import asyncio
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from gateway import Branch, Generation, MaskProcessor, Model, Token, Tokenizer, hookimpl


class Fields(BaseModel, strict=True):
    bad_words: list[Annotated[str, Field(min_length=1, max_length=128)]] = Field(
        [], max_length=1024, description="Matched exactly, within words too."
    )


class BannedPhrases(MaskProcessor):
    """Sampling goes back to a phrase's start. A search may not finish one."""

    request_field = "bad_words"

    def __init__(self, phrases: Iterable[str], tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._phrases: list[bytes] = []  # Sorted, and none begins with another.
        for phrase in sorted(each.encode() for each in phrases):
            if not self._phrases or not phrase.startswith(self._phrases[-1]):
                self._phrases.append(phrase)
        self._longest = max(map(len, self._phrases))
        self._first_bytes = {phrase[0] for phrase in self._phrases}
        self._lacks_a_phrase: NDArray[np.bool_] | None = None

    def review_tokens(self, tokens: Sequence[Token]) -> tuple[int, bool]:
        pieces = self._tail(each.bytes if each.visible else b"" for each in reversed(tokens))
        text, sizes = b"".join(reversed(pieces)), list(accumulate(map(len, pieces)))
        ends = list(self._ends_of(text))
        whole = [end for end in ends if self._begins_with_a_phrase(end)]
        if not (found := whole or [end for end in ends if any(self._rests_after(end))]):
            return 0, False
        return bisect_right(sizes, len(found[0]) - 1) + 1, bool(whole)

    def bitmask(self, branch: Branch) -> NDArray[np.uint8] | None:
        if branch.can_rewind:
            return None
        pieces, control = self._tokenizer.pieces, self._tokenizer.control_tokens
        tail = self._tail(pieces[id] for id in branch.output[::-1] if id not in control)
        allowed = self._tokens_without_a_phrase().copy()
        for end in self._ends_of(b"".join(reversed(tail))):
            for rest in self._rests_after(end):
                allowed[self._tokenizer.starting_with(rest)] = False
        return np.packbits(allowed, bitorder="little")

    def fork(self) -> Self:
        return self

    def _tail(self, backwards: Iterable[bytes]) -> list[bytes]:
        """The last piece, and as many before it as a phrase could span. The last comes first."""
        pieces, size = list[bytes](), 0
        for piece in backwards:
            size += len(piece) if pieces else 0
            pieces.append(piece)
            if size >= self._longest:
                break
        return pieces

    def _ends_of(self, text: bytes) -> Iterator[bytes]:
        return (text[at:] for at, byte in enumerate(text) if byte in self._first_bytes)

    def _begins_with_a_phrase(self, text: bytes) -> bool:
        place = bisect_right(self._phrases, text)
        return place > 0 and text.startswith(self._phrases[place - 1])

    def _rests_after(self, start: bytes) -> Iterator[bytes]:
        for place in range(bisect_right(self._phrases, start), len(self._phrases)):
            if not self._phrases[place].startswith(start):
                return
            yield self._phrases[place][len(start) :]

    def _tokens_without_a_phrase(self) -> NDArray[np.bool_]:
        if self._lacks_a_phrase is None:
            pieces = self._tokenizer.pieces
            # 0xFF is in no phrase, so no match spans two tokens.
            text, ends = b"\xff".join(pieces), np.cumsum([len(each) + 1 for each in pieces])
            found = (re.finditer(re.escape(phrase), text) for phrase in self._phrases)
            self._lacks_a_phrase = np.ones(len(pieces), bool)
            starts = [match.start() for matches in found for match in matches]
            self._lacks_a_phrase[ends.searchsorted(starts, "right")] = False
            self._lacks_a_phrase[[*self._tokenizer.control_tokens]] = True
        return self._lacks_a_phrase


@hookimpl
def gateway_request_fields() -> type[BaseModel]:
    return Fields


@hookimpl
async def gateway_logits_processor(generation: Generation, model: Model) -> BannedPhrases | None:
    if not (phrases := generation.fields.get("bad_words")):
        return None
    return await asyncio.to_thread(BannedPhrases, phrases, model.require_tokenizer("bad_words"))

"""`bad_words`: phrases that the reply's text never has, however it is tokenised."""

import asyncio
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from gateway import Branch, Generation, MaskProcessor, Model, Token, Tokenizer, hookimpl

SIEVE = 8  # Few tokens share this many bytes with a phrase, so most need no closer look.


class Fields(BaseModel, strict=True):
    bad_words: list[Annotated[str, Field(min_length=1, max_length=128, pattern="^[^\ufffd]*$")]] = (
        Field([], max_length=1024, description="Matched exactly, within words too.")
    )


class BannedPhrases(MaskProcessor):
    """Sampling goes back to a phrase's start. A search may not finish one."""

    request_field = "bad_words"
    masks_instead = True

    def __init__(self, phrases: Iterable[str], tokenizer: Tokenizer, has_parts: bool) -> None:
        self._tokenizer = tokenizer
        # The markers around thinking and calls are no part of the reply's text.
        markers = tokenizer.markers.values() if has_parts else ()
        self._unseen = tokenizer.control_tokens.union(markers)
        self._phrases: list[bytes] = []  # Sorted, and none begins with another.
        for phrase in sorted(each.encode() for each in phrases):
            if not self._phrases or not phrase.startswith(self._phrases[-1]):
                self._phrases.append(phrase)
        self._longest = max(map(len, self._phrases))
        self._first_bytes = {phrase[0] for phrase in self._phrases}
        self._bitmask_after = lru_cache(256)(self._bitmask_after_start)

    def review_tokens(self, tokens: Sequence[Token]) -> tuple[int, bool]:
        backwards = (
            it.bytes * (it.visible and it.id not in self._unseen) for it in reversed(tokens)
        )
        pieces = self._tail(backwards)
        text, sizes = b"".join(reversed(pieces)), list(accumulate(map(len, pieces)))
        ends = list(self._ends_of(text))
        whole = [end for end in ends if self._begins_with_a_phrase(end)]
        if not (found := whole or [end for end in ends if any(self._rests_after(end))]):
            return 0, False
        return bisect_right(sizes, len(found[0]) - 1) + 1, bool(whole)

    def bitmask(self, branch: Branch) -> NDArray[np.uint8] | None:
        if branch.can_rewind:
            return None
        pieces = self._tokenizer.pieces
        tail = self._tail(pieces[id] for id in branch.output[::-1] if id not in self._unseen)
        ends = self._ends_of(b"".join(reversed(tail)))
        return self._bitmask_after(next((it for it in ends if any(self._rests_after(it))), b""))

    def prepare_masks(self) -> None:
        """The first takes a scan of the vocabulary, which should not hold up the engine."""
        self._bitmask_after(b"")
        self._tokenizer.starting_with(b"\xff")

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

    def _bitmask_after_start(self, start: bytes) -> NDArray[np.uint8]:
        allowed, starting_with = self._lacks_a_phrase.copy(), cache(self._tokenizer.starting_with)
        for rest in (rest for end in self._ends_of(start) for rest in self._rests_after(end)):
            if starting_with(rest[:SIEVE]):
                allowed[starting_with(rest)] = False
        allowed[[*self._unseen]] = True
        return np.packbits(allowed, bitorder="little")

    @cached_property
    def _lacks_a_phrase(self) -> NDArray[np.bool_]:
        pieces = self._tokenizer.pieces
        # 0xFF is in no phrase, so no match spans two tokens.
        text, ends = b"\xff".join(pieces), np.cumsum([len(each) + 1 for each in pieces])
        found = (re.finditer(re.escape(phrase), text) for phrase in self._phrases)
        lacks = np.ones(len(pieces), bool)
        lacks[ends.searchsorted([it.start() for each in found for it in each], "right")] = False
        return lacks


@hookimpl
def gateway_request_fields() -> type[BaseModel]:
    return Fields


@hookimpl
async def gateway_logits_processor(generation: Generation, model: Model) -> BannedPhrases | None:
    if not (phrases := generation.fields.get("bad_words")):
        return None
    bans = BannedPhrases(
        phrases, model.require_tokenizer("bad_words"), generation.outline.has_parts
    )
    if generation.compares_branches:
        await asyncio.to_thread(bans.prepare_masks)
    return bans

"""What the core needs to know of a model's vocabulary."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Protocol

from gateway.generation import Sampling
from gateway.utils.sharing import shared

NO_TOKENS = frozenset[int]()
SLICE = 2**16
USUAL_TOKEN_LENGTH = 6
TOKENS_AT_A_CUT = 64  # Far more than cutting a text can add.
# Models of one family pad their vocabularies to different sizes.
MOST_PADDING = 1024
TAG = re.compile(r"[<\[].+[>\]]")


class Encoder(Protocol):
    def __call__(self, text: str, /, *, control: bool) -> list[int]:
        """Text to ids, with nothing added. Must be thread-safe.

        `control` says whether the spelling of a control token becomes that token, or stays text.
        """


@dataclass(frozen=True, eq=False)
class Tokenizer:
    encode: Encoder
    pieces: Sequence[bytes] = field(repr=False)
    """The bytes of each token, one entry for each logit. Control tokens are spelt out."""
    end_tokens: frozenset[int]
    control_tokens: frozenset[int] = frozenset()
    """Left out of replies, such as `<|im_end|>`."""
    added_tokens: frozenset[int] = frozenset()
    """Shown in replies, but always matched whole by `encode`, such as `<think>`."""
    prompt_prefix: tuple[int, ...] = ()
    """What goes before a raw text prompt: usually the BOS token, or nothing."""
    chat_template: str | None = field(default=None, repr=False)
    template_variables: Mapping[str, str] = field(default_factory=dict)
    """`bos_token`, `eos_token` and the like."""
    prompt_suffix: tuple[int, ...] = ()
    """What goes after a text that is to be embedded, such as `[SEP]`."""
    infill_tokens: Mapping[str, int] = field(default_factory=dict)
    """Any that its file names: `prefix`, `suffix`, `middle`, `repository`, `file`, `padding`."""

    @cached_property
    def markers(self) -> Mapping[str, int]:
        """The control tokens, and the added tokens that look like tags, by their spelling."""
        tokens = self.control_tokens | self.added_tokens
        spelt = {self.pieces[token].decode(errors="replace"): token for token in tokens}
        return {
            text: token
            for text, token in spelt.items()
            if TAG.fullmatch(text) or (token in self.control_tokens and len(text.strip()) > 1)
        }

    def split(self, text: str) -> list[str | int]:
        """The ids of the `markers` in a text, and the pieces between them."""
        parts = self._marker.split(text)
        return [self.markers.get(part, part) for part in parts if part]

    @cached_property
    def _marker(self) -> re.Pattern[str]:
        return any_of(self.markers)

    def read(self, text: str) -> list[int]:
        """A raw prompt: with its control tokens, and within the prefix and the suffix."""
        ids, prefix = self.encode(text, control=True), list(self.prompt_prefix)
        return [*([] if ids[: len(prefix)] == prefix else prefix), *ids, *self.prompt_suffix]

    def decode(self, ids: Iterable[int]) -> str:
        """With control tokens spelt out, and without the space that some encoders begin with."""
        letter = b"".join(self.pieces[id] for id in self.encode("a", control=False))
        text = bytearray()  # `join` would take 80 bytes for each token.
        for id in ids:
            text += self.pieces[id]
        return text.removeprefix(b" " if letter == b" a" else b"").decode(errors="replace")

    def ending(self, sampling: Sampling) -> frozenset[int]:
        """The tokens that end a choice of this request."""
        own = NO_TOKENS if sampling.ignore_eos else self.end_tokens
        return _union(own, sampling.stop_token_ids) if sampling.stop_token_ids else own

    def exceeds(self, text: str, limit: int) -> bool:
        """True if a long text surely has over `limit` tokens. Ask before tokenising it.

        A tokenizer takes some 200 bytes for each character, so this gives it a slice at a time.
        """
        if len(text) <= max(SLICE, USUAL_TOKEN_LENGTH * limit):
            return False
        if len(text) > limit * self._longest_piece:
            return True
        slices = (text[start : start + SLICE] for start in range(0, len(text), SLICE))
        counts = (len(self.encode(each, control=True)) - TOKENS_AT_A_CUT for each in slices)
        return any(count > limit for count in accumulate(counts))

    @cached_property
    def _longest_piece(self) -> int:
        return max(map(len, self.pieces))

    def starting_with(self, text: bytes) -> Sequence[int]:
        """The tokens whose bytes begin with these, in the order of their bytes. No control ones."""
        pieces, size = self.pieces, len(text)
        start = bisect_left(self._by_bytes, text, key=lambda token: pieces[token][:size])
        end = bisect_right(self._by_bytes, text, start, key=lambda token: pieces[token][:size])
        return self._by_bytes[start:end]

    @cached_property
    def _by_bytes(self) -> list[int]:
        plain = (token for token in range(len(self.pieces)) if token not in self.control_tokens)
        return sorted(plain, key=self.pieces.__getitem__)

    def has_vocabulary_of(self, other: "Tokenizer") -> bool:
        """Control tokens may differ, since a fine-tune may rename some."""
        control = self.control_tokens | other.control_tokens
        pairs = enumerate(zip(self.pieces, other.pieces, strict=False))
        return abs(len(self.pieces) - len(other.pieces)) <= MOST_PADDING and all(
            ours == theirs or not ours or not theirs or token in control
            for token, (ours, theirs) in pairs
        )

    def unknown_id(self, ids: Iterable[int]) -> str | None:
        """A sentence about the first id that is not in the vocabulary, if there is one."""
        size = len(self.pieces)
        for token in ids:
            if not 0 <= token < size:
                return f"there is no token {token}. This model has ids 0 to {size - 1}."
        return None


@shared
def _union(own: frozenset[int], more: Iterable[int]) -> frozenset[int]:
    return own.union(more)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

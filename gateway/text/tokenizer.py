"""What the core needs to know of a model's vocabulary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from gateway.generation import Sampling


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

    def ending(self, sampling: Sampling) -> frozenset[int]:
        """The tokens that end a choice of this request."""
        spelt = self._control_by_piece
        # Control tokens never reach the text, so a stop string that spells one means the token.
        named = {spelt[stop] for stop in map(str.encode, sampling.stop) if stop in spelt}
        own = frozenset() if sampling.ignore_eos else self.end_tokens
        return own.union(sampling.stop_token_ids, named)

    @cached_property
    def _control_by_piece(self) -> dict[bytes, int]:
        return {self.pieces[token]: token for token in self.control_tokens}

"""What the core needs to know of a model's vocabulary."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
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
        own = frozenset() if sampling.ignore_eos else self.end_tokens
        return own.union(sampling.stop_token_ids)

    def unknown_id(self, ids: Iterable[int]) -> str | None:
        """A sentence about the first id that is not in the vocabulary, if there is one."""
        size = len(self.pieces)
        for token in ids:
            if not 0 <= token < size:
                return f"there is no token {token}. This model has ids 0 to {size - 1}."
        return None

"""A sequence's saved state, and the digests by which a later prompt finds it."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from gateway.decoding.arrays import CacheKeys
from gateway.generation import CacheScope

SHORTEST_PREFIX = 64
"""Fewer tokens than this are not worth saving, or restoring."""
DIGEST_BYTES = 16
HASH_STRIDE = 1024


class PrefixHasher:
    """Digests of the prefixes of some tokens. Those of another model or cache scope differ."""

    def __init__(self, tokens: CacheKeys, scope: CacheScope, fingerprint: str) -> None:
        self.tokens = tokens
        seed = hashlib.sha256(repr((fingerprint, scope)).encode()).digest()
        self._strides = [hashlib.sha256(seed)]

    def digest(self, length: int) -> bytes:
        return self._hash(length, b"prefix")[:DIGEST_BYTES]

    def secret(self) -> bytes:
        """Known only to those who have the fingerprint, the scope and the first tokens."""
        return self._hash(SHORTEST_PREFIX, b"key")

    def _hash(self, length: int, purpose: bytes) -> bytes:
        whole = length // HASH_STRIDE
        for stride in range(len(self._strides), whole + 1):
            self._strides.append(state := self._strides[-1].copy())
            state.update(self.tokens[(stride - 1) * HASH_STRIDE : stride * HASH_STRIDE].tobytes())
        state = self._strides[whole].copy()
        state.update(self.tokens[whole * HASH_STRIDE : length].tobytes() + purpose)
        return state.digest()


@dataclass(frozen=True, eq=False)
class Index:
    """Says which prompts a snapshot serves, without holding their tokens."""

    length: int
    stable_length: int
    """The prefix that the conversation's next turn should keep. It is among the `prefixes`."""
    prefixes: list[int]
    """The lengths that the snapshot can be rolled back to, in order."""
    digests: bytes
    """One for each of them."""

    @classmethod
    def of(cls, hasher: PrefixHasher, stable_length: int, prefixes: list[int]) -> Self:
        return cls(
            len(hasher.tokens), stable_length, prefixes, b"".join(map(hasher.digest, prefixes))
        )

    def match(self, hasher: PrefixHasher, longer_than: int = 0) -> int:
        """The longest prefix of the hasher's tokens that it serves, or 0."""
        first = bisect_right(self.prefixes, longer_than)
        end = bisect_right(self.prefixes, len(hasher.tokens))

        def differs(at: int) -> bool:
            return self._digest(at) != hasher.digest(self.prefixes[at])

        if first >= end or differs(first):
            return 0
        return self.prefixes[bisect_left(range(end), True, first + 1, key=differs) - 1]

    def without(self, lengths: Collection[int]) -> Self:
        kept = [at for at, length in enumerate(self.prefixes) if length not in lengths]
        prefixes = [self.prefixes[at] for at in kept]
        return replace(self, prefixes=prefixes, digests=b"".join(map(self._digest, kept)))

    def _digest(self, at: int) -> bytes:
        return self.digests[at * DIGEST_BYTES : (at + 1) * DIGEST_BYTES]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """What a sequence cannot trim, such as its recurrent state, as it was at one length."""

    length: int
    state: memoryview
    is_for_drafts: bool = False
    """It is kept only while the tokens after it may be taken back."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    index: Index
    state: memoryview
    checkpoints: tuple[Checkpoint, ...]
    secret: bytes = field(repr=False)

    @property
    def size(self) -> int:
        return self.state.nbytes + size_of(self.checkpoints)

    def with_at_most(self, count: int) -> Self:
        """That many checkpoints."""
        kept = self.checkpoints
        while len(kept) > count:
            kept = thinned(kept, [self.index.stable_length])
        lost = {it.length for it in self.checkpoints if it not in kept} - {self.index.length}
        return replace(self, index=self.index.without(lost), checkpoints=kept)


def size_of(checkpoints: Iterable[Checkpoint]) -> int:
    return sum(each.state.nbytes for each in checkpoints)


def thinned(checkpoints: tuple[Checkpoint, ...], forks: Iterable[int]) -> tuple[Checkpoint, ...]:
    """Without the one that saves the least prefill. The first and the last of three or more stay.

    Those that serve `forks`, where prompts are expected to diverge, are the last to go.
    """
    lengths = [each.length for each in checkpoints]
    needed = {bisect_right(lengths, fork) - 1 for fork in forks}
    inner = range(1, len(lengths) - 1)
    least = min(inner, key=lambda at: (at in needed, lengths[at + 1] - lengths[at - 1]))
    return checkpoints[:least] + checkpoints[least + 1 :]

"""Sends a conversation back to the replica that has its prefix."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Generic, TypeVar

from cachetools import LRUCache

from gateway.generation import Chat, Generation
from gateway.media import Speech
from gateway.text.tokenizer import any_of

Replica = TypeVar("Replica", bound=Hashable)

REMEMBERED = 2**16
BLOCK = 512  # Of characters or tokens. A shorter prompt is quick to prefill anywhere.
SPARE_REQUESTS = 4


class Affinity(Generic[Replica]):
    """It keeps only digests, and those of different cache scopes never match."""

    def __init__(self) -> None:
        self._replicas = LRUCache[bytes, Replica](REMEMBERED)

    def home(self, generation: Generation, loads: Mapping[Replica, int]) -> Replica | None:
        """The replica that had the longest earlier prompt that this one goes on from.

        None if there is none among `loads`, or if it has far more requests than another.
        """
        digests = list(_digests(generation))
        if isinstance(chat := generation.prompt, Chat):
            is_short = sum(len(each["content"]) for each in chat.messages) < BLOCK
            digests = digests[:-1] if is_short else digests
        for replica in map(self._replicas.get, reversed(digests)):
            if replica is not None and replica in loads:
                is_busy = loads[replica] > 2 * min(loads.values()) + SPARE_REQUESTS
                return None if is_busy else replica
        return None

    def note(self, generation: Generation, replica: Replica) -> None:
        """Only the whole prompt counts, so conversations that share instructions still spread."""
        for digest in list(_digests(generation))[-1:]:
            self._replicas[digest] = replica


def _digests(generation: Generation) -> Iterator[bytes]:
    """Of the prompt up to each of its messages, or up to each whole block."""
    prompt, parts = generation.prompt, list[object]()
    if isinstance(prompt, Chat):
        marks = any_of(generation.images)  # An image has a new one in each request.
        parts += [(each["role"], marks.sub("", each["content"])) for each in prompt.messages]
    elif isinstance(prompt, str | tuple):
        parts += [prompt[end - BLOCK : end] for end in range(BLOCK, len(prompt) + 1, BLOCK)]
    elif isinstance(prompt, Speech):
        parts.append(hashlib.sha256(prompt.samples.tobytes()).digest())
    so_far = hashlib.sha256(repr((generation.model, generation.cache_scope)).encode())
    for part in parts:
        so_far.update(repr(part).encode())
        yield so_far.digest()

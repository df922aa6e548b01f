"""Finds the places in a chat's tokens where later prompts are likely to diverge from it."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

from cachetools import LRUCache

from gateway.decoding.arrays import CacheKeys
from gateway.decoding.token_list import common_prefix
from gateway.errors import RequestError
from gateway.generation import Chat

Encode: TypeAlias = Callable[[Chat], CacheKeys]

INSTRUCTIONS = ("system", "developer")
OTHER_QUESTION: Mapping[str, Any] = {"role": "user", "content": "?"}
MOST_BREAKPOINTS = 4


def end_of_history(chat: Chat, keys: CacheKeys, encode: Encode) -> int:
    """The next turn may not keep even the opening of this reply: templates rewrite past turns."""
    with suppress(RequestError):
        return common_prefix(keys, encode(replace(chat, add_generation_prompt=False)))
    return len(keys)


def length_of_opening(chat: Chat, encode: Encode) -> int:
    """How many tokens open the reply. It is quick, since it tries the template on a short chat."""
    switches = {name: value for name, value in chat.template_kwargs.items() if name != "tools"}
    short = Chat((OTHER_QUESTION,), template_kwargs=switches)
    with suppress(RequestError):
        return len(keys := encode(short)) - end_of_history(short, keys, encode)
    return 0


class ForkPoints:
    """Each is found by encoding a chat that diverges there, so it remembers them between turns."""

    def __init__(self) -> None:
        self._known = LRUCache[bytes, int](1024)
        self._lock = threading.Lock()

    def of(self, chat: Chat, keys: CacheKeys, scope: str, encode: Encode) -> tuple[int, ...]:
        found = set()
        for other in _diverging(chat):
            name = hashlib.sha256(repr((scope, other)).encode()).digest()
            with self._lock:
                length = self._known.get(name)
            if length is None:
                length = 0
                with suppress(RequestError):
                    length = common_prefix(keys, encode(other))
                with self._lock:
                    self._known[name] = length
            found.add(length)
        return tuple(sorted(found - {0}))


def _diverging(chat: Chat) -> Iterator[Chat]:
    """At the instructions' end, on each side of the user's last turn, and at the client's marks."""
    messages, closed = chat.messages, replace(chat, add_generation_prompt=False)
    closed, roles = replace(closed, continue_final_message=False), [it["role"] for it in messages]
    first = next((at for at, role in enumerate(roles) if role not in INSTRUCTIONS), len(roles))
    last = max((at for at, role in enumerate(roles) if role == "user"), default=first)
    for start in {first, last}:
        yield replace(closed, messages=(*messages[:start], OTHER_QUESTION))
    if last + 1 < len(messages):  # A new question makes some templates drop the thinking from here.
        yield replace(closed, messages=messages[: last + 1])
    for text in chat.cache_breakpoints[-MOST_BREAKPOINTS:]:
        for at, message in reversed(list(enumerate(messages))):
            before, found, _ = message["content"].rpartition(text)
            if found:
                cut = *messages[:at], {**message, "content": before + found}
                yield replace(closed, messages=(*cut, *[OTHER_QUESTION] * (at < first)))
                break

"""Keeps a marker that a message quotes, such as `<|im_end|>`, from becoming that token.

Before rendering, each quoted marker is swapped for a number that nobody can guess. So whatever
markers the rendered text has are the template's, and the numbers go back in as plain text.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from gateway.generation import Chat, Markup
from gateway.text.tokenizer import Tokenizer, any_of


class Markers:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        control = self._by_text(tokenizer.control_tokens)
        # Other added tokens are ordinary vocabulary, such as `<table>` or a run of spaces.
        added = self._by_text(tokenizer.added_tokens)
        self._ids = control | {text: added[text] for text in added if text in template}
        self._tokens = frozenset(self._ids.values())
        self._control = any_of(control)
        self._marker = any_of(self._ids)
        self._secret = str(secrets.randbits(128))
        self._numbers = {text: f"{self._secret}{token:08}" for text, token in self._ids.items()}
        self._by_number = {number: text for text, number in self._numbers.items()}
        self._hidden = re.compile(rf"{self._secret}\d{{8}}")
        self._spell = cache(self._spell_out)

    def hide(self, chat: Chat) -> Chat:
        # The model writes markers like `<think>` in its own turns, and templates look for them.
        messages = tuple(
            self._hide(message, self._control if message["role"] == "assistant" else self._marker)
            for message in chat.messages
        )
        kwargs = self._hide(chat.template_kwargs, self._marker)
        return replace(chat, messages=messages, template_kwargs=kwargs)

    def encode(self, rendered: str) -> list[int]:
        """Encode what a template made of a hidden chat."""
        encode = self._tokenizer.encode
        ids: list[int] = []
        ordinary: list[str] = []
        for part in self._marker.split(rendered):
            if self._secret in part:
                ids += encode("".join(ordinary), control=True) + self._encode_as_text(part)
                ordinary.clear()
            else:
                ordinary.append(part)
        return ids + encode("".join(ordinary), control=True)

    def reveal(self, rendered: str) -> str:
        """With each hidden marker spelt again."""
        return self._hidden.sub(lambda found: self._by_number[found[0]], rendered)

    def _by_text(self, tokens: Iterable[int]) -> dict[str, int]:
        texts = {self._tokenizer.pieces[token].decode(errors="replace"): token for token in tokens}
        return {text: token for text, token in texts.items() if len(text.strip()) > 1}

    def _hide(self, value: Any, markers: re.Pattern[str]) -> Any:
        if isinstance(value, Markup):
            parts = enumerate(value.parts)
            return "".join(part if at % 2 else self._hide(part, markers) for at, part in parts)
        if isinstance(value, str):
            return markers.sub(lambda found: self._numbers[found[0]], value)
        if isinstance(value, Mapping):
            return {self._hide(key, markers): self._hide(value[key], markers) for key in value}
        if isinstance(value, list | tuple):
            return [self._hide(item, markers) for item in value]
        return value

    def _encode_as_text(self, part: str) -> list[int]:
        ids: list[int] = []
        for token in self._tokenizer.encode(self.reveal(part), control=False):
            ids += self._spell(token) if token in self._tokens else [token]
        return ids

    def _spell_out(self, marker: int) -> list[int]:
        """Ordinary tokens with a marker's bytes, for one that the encoder insists on matching."""
        rest = self._tokenizer.pieces[marker]
        parts = {
            piece: token
            for token, piece in enumerate(self._tokenizer.pieces)
            if piece and piece in rest and token not in self._tokens
        }
        ids = []
        while piece := max(filter(rest.startswith, parts), key=len, default=None):
            ids.append(parts[piece])
            rest = rest.removeprefix(piece)
        return ids

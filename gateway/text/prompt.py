"""Turns any form of prompt into the ids that the model reads."""

from collections.abc import Mapping
from functools import cached_property

import jinja2

from gateway.errors import StartupError
from gateway.generation import Chat
from gateway.media import Image
from gateway.text.markers import Markers
from gateway.text.template import PLAIN_TEMPLATE, ChatTemplate
from gateway.text.tokenizer import Tokenizer, any_of
from gateway.text.turn_end import find_turn_end


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, chat_template: str | None = None) -> None:
        self._tokenizer = tokenizer
        source = chat_template or tokenizer.chat_template
        prefix = b"".join(tokenizer.pieces[token] for token in tokenizer.prompt_prefix)
        variables = {
            **tokenizer.template_variables,
            "prompt_prefix": prefix.decode(errors="replace"),
        }
        # Some GGUF files have only the name of a template, such as "rwkv-world".
        if not source or "{" not in source:
            source = PLAIN_TEMPLATE
        try:
            self._template = ChatTemplate(source, variables)
        except jinja2.TemplateError as error:
            raise StartupError(
                f"its chat template does not compile ({error}). Set another as `chat_template`."
            ) from error
        self.source = source
        self._markers = Markers(tokenizer, source)
        self.chat_stops = self._template.stops()
        """Stop strings that every chat needs in order to end its turn."""

    @cached_property
    def turn_end(self) -> int | None:
        """The token that ends a turn, if it is not one of the model's end tokens already."""
        return find_turn_end(self.render, self._tokenizer)

    def render(self, chat: Chat) -> str:
        return self._template.render(chat)

    def encode(self, prompt: Chat | str | tuple[int, ...], limit: int | None = None) -> list[int]:
        """Raises `OverflowError`, with its length, for a long text of over `limit` tokens."""
        if isinstance(prompt, tuple):
            return list(prompt)
        text = prompt if isinstance(prompt, str) else self.render(self._markers.hide(prompt))
        if limit and self._tokenizer.exceeds(plain := self._markers.reveal(text), limit):
            raise OverflowError(len(plain))
        # A chat gets no prefix: a template that wants a BOS writes its own.
        return self._tokenizer.read(text) if isinstance(prompt, str) else self._markers.encode(text)

    def encode_around(
        self, chat: Chat, images: Mapping[str, Image], placeholder: str | None, limit: int
    ) -> list[list[int] | Image]:
        """As `encode`, with the images where the template puts them."""
        marks, hidden = any_of(images), self._markers.hide(chat)
        given = [mark for message in chat.messages for mark in marks.findall(message["content"])]
        text = self._template.render(hidden, marks if placeholder else None)
        if self._tokenizer.exceeds(plain := self._markers.reveal(text), limit):
            raise OverflowError(len(plain))
        texts = text.split(placeholder) if placeholder else marks.split(text)[::2]
        shown = given if placeholder else marks.findall(text)
        if len(texts) != len(shown) + 1 or set(shown) != set(given):
            image = images[(given or list(images))[-1]]
            raise image.refusal("the model's chat template has no place for an image there")
        parts: list[list[int] | Image] = [self._markers.encode(texts[0])]
        for mark, after in zip(shown, texts[1:], strict=True):
            parts += images[mark], self._markers.encode(after)
        return parts

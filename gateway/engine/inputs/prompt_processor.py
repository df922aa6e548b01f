"""From a prompt of any kind to what the model is fed: tokens, embeddings and images' tiles."""

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gateway.backend import Capacity
from gateway.decoding.arrays import CacheKeys
from gateway.engine.kv_cache.rollback import Rollback
from gateway.engine.prompt.encoded import EncodedPrompt
from gateway.engine.prompt.media import MediaEncoder, PromptTile
from gateway.errors import ContextError, RequestError, SettingError
from gateway.generation import AnyPrompt, Chat, Embeddings, Generation, Texts
from gateway.media import Image, Speech
from gateway.settings.schema import ModelSettings
from gateway.text.prompt import PromptEncoder
from gateway.text.template import PLAIN_TEMPLATE
from gateway.text.tokenizer import Tokenizer

logger = logging.getLogger("gateway")


class PromptProcessor:
    def __init__(
        self,
        tokenizer: Tokenizer,
        capacity: Capacity,
        settings: ModelSettings,
        rollback: Rollback | None,
        media: MediaEncoder | None,
    ) -> None:
        self._tokenizer, self._capacity, self._media = tokenizer, capacity, media
        self._encoder = PromptEncoder(tokenizer, settings.chat_template)
        if self._encoder.source is PLAIN_TEMPLATE and not (media and media.hears):
            logger.warning("The model has no chat template, so chats get a plain one.")
        self._placeholder = _token_id(settings.placeholder_token, tokenizer)
        self._rollback = rollback
        self.chat_stops = self._encoder.chat_stops

    def encode(self, generation: Generation, abandoned: threading.Event) -> EncodedPrompt:
        """Once `abandoned` is set, it decodes no further image."""
        prompt = generation.prompt
        assert not isinstance(prompt, Texts)
        if isinstance(prompt, Embeddings):
            if generation.report_prompt:
                raise RequestError("prompt_embeds: they have no tokens.", param="prompt_embeds")
            width = self._capacity.embedding_width
            if prompt.ids and prompt.rows.size != len(prompt.ids) * (width or 0):
                read = (id for id in prompt.ids if id != self._placeholder)
                self.check_ids(read, "prompt_token_ids")
            encoded = EncodedPrompt.of_rows(prompt, width, self._placeholder)
        elif isinstance(prompt, Speech):
            if generation.report_prompt or not self._media:
                raise RequestError("A sound has no tokens to report or to step.", param="file")
            self.check_ids(prompt.ids, "prompt")
            encoded = EncodedPrompt.of_parts([self._media.tile_of(prompt, generation), prompt.ids])
        else:
            encoded = self._encode_text(prompt, generation, abandoned)
        keys, forks = encoded.keys, tuple[int, ...]()
        stable_length = len(keys) - 1  # A repeat reads the last token again.
        if isinstance(prompt, Chat) and self._rollback:

            def encode(chat: Chat) -> CacheKeys:
                return self._encode_text(chat, generation, abandoned).keys

            scope = generation.cache_scope
            next_turn, forks = self._rollback.expected_forks(prompt, keys, scope, encode)
            stable_length = min(stable_length, next_turn)
        return replace(encoded, stable_length=max(stable_length, 0), forks=forks)

    def check_ids(self, ids: Iterable[int], param: str) -> None:
        if problem := self._tokenizer.unknown_id(ids):
            raise RequestError(f"{param}: {problem}", param=param)

    def _encode_text(
        self,
        prompt: Chat | str | tuple[int, ...],
        generation: Generation,
        abandoned: threading.Event,
    ) -> EncodedPrompt:
        try:
            if generation.images and isinstance(prompt, Chat):
                return EncodedPrompt.of_parts(self._with_images(prompt, generation, abandoned))
            ids = self._encoder.encode(prompt, self._capacity.context_length)
        except OverflowError as error:
            # It is too long to be worth tokenising, so its length is estimated.
            limit = self._capacity.context_length
            raise ContextError(
                max(error.args[0] // 4, limit + 1), limit, field_of(prompt)
            ) from None
        self.check_ids(ids, field_of(prompt))
        return EncodedPrompt.of_tokens(ids)

    def _with_images(
        self, chat: Chat, generation: Generation, abandoned: threading.Event
    ) -> Iterator[PromptTile | Sequence[int]]:
        first = next(iter(generation.images.values()))
        if not (images := self._media):
            raise first.refusal("a stepped request takes no image")
        if generation.report_prompt:
            raise first.refusal("an image has no tokens to report")
        limit, length = self._capacity.context_length, 0
        for each in self._encoder.encode_around(chat, generation.images, images.placeholder, limit):
            if abandoned.is_set():
                raise first.refusal("nobody waits for it any more")
            for part in images.parts(each, generation) if isinstance(each, Image) else [each]:
                if (length := length + self._checked_length(part)) > limit:
                    raise ContextError(length, limit, "messages")
                yield part

    def _checked_length(self, part: PromptTile | Sequence[int]) -> int:
        if not isinstance(part, PromptTile):
            return len(part)
        if part.tile.is_bidirectional and part.tile.length > self._capacity.batch_tokens:
            problem = f"it needs the model's batch_tokens to be at least {part.tile.length}"
            raise part.source.image.refusal(problem)
        return part.tile.length


def _token_id(token: int | str | None, tokenizer: Tokenizer) -> int | None:
    if not isinstance(token, str):
        return token
    if not token or token.encode() not in tokenizer.pieces:
        raise SettingError(("placeholder_token",), f"the model has no token {token!r}.")
    return tokenizer.pieces.index(token.encode())


def field_of(prompt: AnyPrompt) -> str:
    return {Chat: "messages", Embeddings: "prompt_embeds"}.get(type(prompt), "prompt")

"""Input processing: tokenises a generation, checks it against a model, and makes a request."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np

from gateway.backend import Capacity
from gateway.decoding.branch import CoreBranch
from gateway.decoding.default_search import SamplingSearch
from gateway.decoding.processors import LogitsProcessor
from gateway.decoding.search import Decoding, Search
from gateway.decoding.stages import in_order
from gateway.decoding.token_list import common_prefix
from gateway.engine.companions import EncodedCompanion, share_of_cache
from gateway.engine.images import ImageEncoder, PromptTile
from gateway.engine.prompt import EncodedPrompt
from gateway.engine.request import Request
from gateway.engine.speculation import Speculation
from gateway.errors import RequestError, SettingError
from gateway.generation import AnyPrompt, Chat, Embeddings, Generation, Sampling, Texts
from gateway.images import Image
from gateway.settings.schema import ModelSettings
from gateway.structure.parser import OutputParser
from gateway.text.detokenizer import Detokenizer
from gateway.text.prompt import PromptEncoder
from gateway.text.template import PLAIN_TEMPLATE
from gateway.text.tokenizer import Tokenizer

logger = logging.getLogger("gateway")


class InputProcessor:
    def __init__(
        self,
        tokenizer: Tokenizer,
        capacity: Capacity,
        settings: ModelSettings,
        images: ImageEncoder | None = None,
    ) -> None:
        self._images = images
        self._tokenizer = tokenizer
        self._capacity = capacity
        self._jump_forward = settings.jump_forward
        self._encoder = PromptEncoder(tokenizer, settings.chat_template)
        if self._encoder.source is PLAIN_TEMPLATE:
            logger.warning("The model has no chat template, so chats get a plain one.")
        self._placeholder = _token_id(settings.placeholder_token, tokenizer)
        self._turns = WeakValueDictionary[str, asyncio.Lock]()
        self._awaited = set[str]()  # The ids of the requests that are being made.

    async def make_request(self, generation: Generation, decoding: Decoding) -> Request:
        def make() -> Request:
            return self._request_for(self._encode(generation), generation, decoding)

        # A batch's prompts go one at a time, so that other requests can come between them.
        async with self._turns.setdefault(generation.request_id, asyncio.Lock()):
            self._awaited.add(generation.request_id)
            try:
                return await _on_a_thread(make)
            finally:
                self._awaited.discard(generation.request_id)

    def _encode(self, generation: Generation) -> EncodedPrompt:
        prompt = generation.prompt
        assert not isinstance(prompt, Texts)
        if isinstance(prompt, Embeddings):
            if generation.report_prompt:
                raise RequestError("prompt_embeds: they have no tokens.", param="prompt_embeds")
            width = self._capacity.embedding_width
            if prompt.ids and prompt.rows.size != len(prompt.ids) * (width or 0):
                read = (id for id in prompt.ids if id != self._placeholder)
                self._check_ids(read, "prompt_token_ids")
            encoded = EncodedPrompt.of_rows(prompt, width, self._placeholder)
        else:
            encoded = self._encode_text(prompt, generation)
        if self._capacity.can_trim:
            return encoded
        # A repeat reads the last token again. A chat's next turn may not even keep the opening of
        # this reply, since templates write past turns differently.
        lasting = len(encoded.keys) - 1
        if isinstance(prompt, Chat) and prompt.add_generation_prompt:
            with suppress(RequestError):
                history = self._encode_text(
                    replace(prompt, add_generation_prompt=False), generation
                )
                lasting = common_prefix(encoded.keys[:lasting], history.keys)
        return replace(encoded, checkpoint=lasting or None)

    def _encode_text(
        self, prompt: Chat | str | tuple[int, ...], generation: Generation
    ) -> EncodedPrompt:
        try:
            if generation.images and isinstance(prompt, Chat):
                return EncodedPrompt.of_parts(self._with_images(prompt, generation))
            ids = self._encoder.encode(prompt, self._capacity.context_length)
        except OverflowError as error:
            raise self._too_long(f"{error} characters", _param(prompt)) from None
        self._check_ids(ids, _param(prompt))
        return EncodedPrompt.of_tokens(ids)

    def _with_images(
        self, chat: Chat, generation: Generation
    ) -> Iterator[PromptTile | Sequence[int]]:
        images, capacity, length = self._images, self._capacity, 0
        if not images or generation.report_prompt:
            why = (
                "an image has no tokens to report" if images else "a stepped request takes no image"
            )
            raise next(iter(generation.images.values())).refusal(why)
        limit = capacity.context_length
        for each in self._encoder.encode_around(chat, generation.images, images.placeholder, limit):
            if isinstance(each, Image) and generation.request_id not in self._awaited:
                raise each.refusal("nobody waits for it any more")
            for part in images.parts(each, generation) if isinstance(each, Image) else [each]:
                size = part.tile.length if isinstance(part, PromptTile) else len(part)
                if (length := length + size) > limit:  # Before any further image is decoded.
                    raise self._too_long(f"over {limit} tokens with its images", "messages")
                if (
                    isinstance(part, PromptTile)
                    and part.tile.is_bidirectional
                    and size > capacity.batch_tokens
                ):
                    raise part.source.image.refusal(
                        f"it needs the model's batch_tokens to be at least {size}"
                    )
                yield part

    def _request_for(
        self, prompt: EncodedPrompt, generation: Generation, decoding: Decoding
    ) -> Request:
        sampling = generation.sampling
        if isinstance(generation.prompt, Chat) and self._encoder.chat_stops:
            stop = [*sampling.stop, *self._encoder.chat_stops]
            generation = replace(generation, sampling=sampling.model_copy(update={"stop": stop}))
        max_tokens = self._token_limit(len(prompt.keys), sampling, _param(generation.prompt))
        self._check_ids(sampling.logit_bias, "logit_bias")
        self._check_ids(sampling.stop_token_ids, "stop_token_ids")
        ending = self._tokenizer.ending(sampling)
        if sampling.min_tokens and len(ending) == len(self._tokenizer.pieces):
            raise RequestError("min_tokens cannot be met: every token stops.", param="min_tokens")

        processors = in_order(decoding.processors)
        prompt, reopened = self._reopen(prompt, processors)
        companions = self._companions(prompt, generation, processors) if max_tokens else []
        copies, room = share_of_cache(self._capacity, prompt, companions)
        for each in companions:
            context = each.model.context_length if each.model else self._capacity.context_length
            max_tokens = min(max_tokens, room, context - len(each.prompt.keys))
            if max_tokens < 1:
                raise _no_room_for(processors[each.place], len(each.prompt.keys))
        root = self._root(prompt, generation, decoding, max_tokens)
        root.reopened = reopened
        search = self._search(decoding, generation, copies, room) if max_tokens else None
        # Drafts pay only where one token is drawn from each row, and need a rollback.
        can_draft = self._capacity.can_trim and not decoding.search and not companions
        drafter = decoding.batch_drafter if can_draft else None
        return Request(
            generation,
            prompt,
            root,
            search,
            self._tokenizer,
            self._capacity,
            jump_forward=self._jump_forward and not companions,
            speculation=Speculation(drafter, generation) if drafter else None,
            companions=companions,
        )

    def _reopen(
        self, prompt: EncodedPrompt, processors: list[LogitsProcessor]
    ) -> tuple[EncodedPrompt, bytes]:
        """Without the tokens that the reply is to write again, and then their bytes."""
        if prompt.embeddings is not None or not processors:
            return prompt, b""
        # Only the text after the last image can be written again.
        ids = prompt.keys[prompt.tiles[-1].end if prompt.tiles else 0 :].astype(np.int32)
        kept = len(prompt.keys) - max(processor.reopen_prompt(ids) for processor in processors)
        checkpoint = prompt.checkpoint and min(prompt.checkpoint, kept - 1)
        text = b"".join(self._tokenizer.pieces[token] for token in prompt.keys[kept:].tolist())
        return replace(prompt, keys=prompt.keys[:kept], checkpoint=checkpoint or None), text

    def _companions(
        self, prompt: EncodedPrompt, generation: Generation, processors: list[LogitsProcessor]
    ) -> list[EncodedCompanion]:
        companions = []
        for place, processor in enumerate(processors):
            if not (companion := processor.companion):
                continue
            try:
                if isinstance(companion.prompt, slice):
                    own = EncodedPrompt(prompt.keys[companion.prompt])
                else:
                    asked = replace(generation, prompt=companion.prompt, report_prompt=False)
                    own = self._encode(asked)
                if not len(own.keys) or own.keys.min() < 0:
                    raise RequestError("it needs a prompt of tokens.")
            except RequestError as error:
                name = processor.request_field
                message = f"{name or processor}: {error}"
                raise RequestError(message, param=name, code=error.code) from None
            companions.append(EncodedCompanion(place, own, companion.model))
        return companions

    def _root(
        self, prompt: EncodedPrompt, generation: Generation, decoding: Decoding, max_tokens: int
    ) -> CoreBranch:
        tokenizer, outline = self._tokenizer, generation.outline
        control_pieces = (tokenizer.pieces[token] for token in tokenizer.control_tokens)
        answer = Detokenizer(generation.sampling.stop, control_pieces)
        text = OutputParser(outline, tokenizer, answer) if outline.has_parts else answer
        return CoreBranch(prompt.keys, generation, tokenizer, text, decoding.processors, max_tokens)

    def _token_limit(self, prompt_length: int, sampling: Sampling, param: str) -> int:
        if not prompt_length:
            raise RequestError(f"{param}: the prompt has no tokens.", param=param)
        room = self._capacity.context_length - prompt_length
        if room < (sampling.max_tokens != 0):
            raise self._too_long(f"{prompt_length} tokens", param)
        return room if sampling.max_tokens is None else min(sampling.max_tokens, room)

    def _too_long(self, size: str, param: str) -> RequestError:
        return RequestError(
            f"The prompt has {size}, which leaves no room for a reply in this model's context of "
            f"{self._capacity.context_length} tokens.",
            param=param,
            code="context_length_exceeded",
        )

    def _check_ids(self, ids: Iterable[int], param: str) -> None:
        if problem := self._tokenizer.unknown_id(ids):
            raise RequestError(f"{param}: {problem}", param=param)

    def _search(self, decoding: Decoding, generation: Generation, copies: int, room: int) -> Search:
        """Each branch takes `copies` sequences."""
        sequences = self._capacity.sequences // copies
        # Samples can take turns, so they leave some sequences for other requests.
        search = decoding.search or SamplingSearch(
            generation, max_width=max(sequences - sequences // 4, 1), room=room
        )
        if search.width > sequences:
            raise RequestError(
                f"The search has a width of {search.width}, and this model runs at most "
                f"{sequences} sequences at once{', with companions' * (copies > 1)}.",
                param="best_of" if generation.sampling.best_of else "n",
            )
        return search


async def _on_a_thread(make: Callable[[], Request]) -> Request:
    try:
        making = asyncio.get_running_loop().run_in_executor(None, make)
    except RuntimeError:  # Executors stop with the main thread, and a `Pipeline` may go on.
        return make()
    return await making


def _no_room_for(processor: LogitsProcessor, length: int) -> RequestError:
    name = processor.request_field
    return RequestError(
        f"{name or processor}: a second prompt of {length} tokens leaves no room for a reply.",
        param=name,
        code="context_length_exceeded",
    )


def _token_id(token: int | str | None, tokenizer: Tokenizer) -> int | None:
    if not isinstance(token, str):
        return token
    if not token or token.encode() not in tokenizer.pieces:
        raise SettingError(("placeholder_token",), f"the model has no token {token!r}.")
    return tokenizer.pieces.index(token.encode())


def _param(prompt: AnyPrompt) -> str:
    return {Chat: "messages", Embeddings: "prompt_embeds"}.get(type(prompt), "prompt")

"""Input processing: checks a generation against a model, and makes a request of it."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from gateway.backend import Capacity
from gateway.context import current_caller
from gateway.decoding.branch import CoreBranch
from gateway.decoding.default_search import SamplingSearch
from gateway.decoding.processors import LogitsProcessor, Reopener
from gateway.decoding.search import Decoding, Search
from gateway.decoding.stages import in_order
from gateway.engine.inputs.prompt_processor import PromptProcessor, field_of
from gateway.engine.kv_cache.rollback import Rollback
from gateway.engine.prompt.encoded import EncodedPrompt
from gateway.engine.prompt.media import MediaEncoder
from gateway.engine.request.companions import EncodedCompanion, share_of_cache
from gateway.engine.request.drafts import RequestDrafts
from gateway.engine.request.driver import SearchDriver
from gateway.engine.request.request import Request
from gateway.engine.waiting import CallersLoop
from gateway.errors import ContextError, RequestError
from gateway.generation import Chat, Generation, Sampling
from gateway.settings.schema import ModelSettings
from gateway.structure.parser import OutputParser
from gateway.text.detokenizer import Detokenizer
from gateway.text.tokenizer import Tokenizer


class InputProcessor:
    def __init__(
        self,
        tokenizer: Tokenizer,
        capacity: Capacity,
        settings: ModelSettings,
        rollback: Rollback | None = None,
        media: MediaEncoder | None = None,
    ) -> None:
        """Without a `rollback`, the KV cache is another engine's, and nothing is drafted."""
        self._prompts = PromptProcessor(tokenizer, capacity, settings, rollback, media)
        self._allows_drafts = bool(rollback and rollback.allows_drafts)
        self._tokenizer = tokenizer
        self._capacity = capacity
        self._jump_forward = settings.jump_forward
        self._turns = WeakValueDictionary[str, asyncio.Lock]()

    async def make_request(self, generation: Generation, decoding: Decoding) -> Request:
        driver = await self.make_driver(generation, decoding)
        return Request(generation, driver.prompt, driver, self._tokenizer, current_caller().digest)

    async def make_driver(self, generation: Generation, decoding: Decoding) -> SearchDriver:
        abandoned = threading.Event()
        make = partial(self._driver_for, generation, decoding, abandoned, CallersLoop())

        # A batch's prompts go one at a time, so that other requests can come between them.
        async with self._turns.setdefault(generation.request_id, asyncio.Lock()):
            try:
                return await _in_an_executor(make)
            finally:
                abandoned.set()

    def _driver_for(
        self,
        generation: Generation,
        decoding: Decoding,
        abandoned: threading.Event,
        loop: CallersLoop,
    ) -> SearchDriver:
        prompt, sampling = self._prompts.encode(generation, abandoned), generation.sampling
        if isinstance(generation.prompt, Chat) and self._prompts.chat_stops:
            stop = [*sampling.stop, *self._prompts.chat_stops]
            generation = replace(generation, sampling=sampling.model_copy(update={"stop": stop}))
        max_tokens = self._token_limit(len(prompt.keys), sampling, field_of(generation.prompt))
        self._prompts.check_ids(sampling.logit_bias, "logit_bias")
        self._prompts.check_ids(sampling.stop_token_ids, "stop_token_ids")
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
        others_can = all(each.model.can_roll_back for each in companions if each.model)
        can_draft = self._allows_drafts and others_can and not decoding.search
        drafter = decoding.drafter if can_draft else None
        return SearchDriver(
            prompt,
            root,
            search,
            sampling.n,
            self._capacity,
            loop,
            jump_forward=self._jump_forward and others_can,
            drafts=RequestDrafts(drafter, generation) if drafter else None,
            companions=companions,
        )

    def _reopen(
        self, prompt: EncodedPrompt, processors: list[LogitsProcessor]
    ) -> tuple[EncodedPrompt, bytes]:
        """Without the tokens that the reply is to write again, and then their bytes."""
        reopeners = [each for each in processors if isinstance(each, Reopener)]
        if prompt.embeddings is not None or not reopeners:
            return prompt, b""
        # Only the text after the last image can be written again.
        ids = prompt.keys[prompt.tiles[-1].end if prompt.tiles else 0 :].astype(np.int32)
        kept = len(prompt.keys) - max(each.reopen_prompt(ids) for each in reopeners)
        text = b"".join(self._tokenizer.pieces[token] for token in prompt.keys[kept:].tolist())
        return replace(
            prompt, keys=prompt.keys[:kept], stable_length=min(prompt.stable_length, kept - 1)
        ), text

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
                    own = self._prompts.encode(asked, threading.Event())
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
        ends = tokenizer.ending(generation.sampling)
        text = OutputParser(outline, tokenizer, answer, ends) if outline.has_parts else answer
        return CoreBranch(prompt.keys, generation, tokenizer, text, decoding.processors, max_tokens)

    def _token_limit(self, prompt_length: int, sampling: Sampling, param: str) -> int:
        if not prompt_length:
            raise RequestError(f"{param}: the prompt has no tokens.", param=param)
        room = self._capacity.context_length - prompt_length
        if room < (sampling.max_tokens != 0):
            raise ContextError(prompt_length, self._capacity.context_length, param)
        return room if sampling.max_tokens is None else min(sampling.max_tokens, room)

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


async def _in_an_executor(make: Callable[[], SearchDriver]) -> SearchDriver:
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

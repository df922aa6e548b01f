"""An OpenAI-compatible server as a generator."""

import logging
from collections.abc import AsyncIterator, Set
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from importlib.util import find_spec
from os.path import expanduser
from typing import Any

import httpx

from gateway import (
    Chat,
    Decoding,
    Event,
    GatewayError,
    Generation,
    Generator,
    Logits,
    ModelSettings,
    RequestError,
    SettingError,
    Stepper,
    Texts,
    Tokenizer,
    UnsupportedError,
)
from gateway_common.architecture import read_architecture
from gateway_remote import token_events
from gateway_remote.bodies import write_body
from gateway_remote.detection import Peer, detect
from gateway_remote.ollama import within_context
from gateway_remote.options import Options
from gateway_remote.overflow import has_too_long_a_reply, recognised
from gateway_remote.replies import ReplyReader
from gateway_remote.rows import Rows
from gateway_remote.upstream import Upstream
from gateway_remote.vectors import check_ids, embed, rerank

logger = logging.getLogger("gateway.remote")

# The server has its own, and would not apply these.
LOCAL_SETTINGS = (
    "revision",
    "context_length",
    "chat_template",
    "deterministic",
    "placeholder_token",
    "model_defaults",
)


class Remote(Generator):
    # Nothing is known of the server's precision.
    tolerance = 0.25
    embeds = reranks = renders_chats = sees_images = True

    def __init__(self, settings: ModelSettings, options: Options) -> None:
        for name in LOCAL_SETTINGS:
            if getattr(settings, name):
                raise SettingError((name,), "set this on the remote server.")
        self._options = options
        self._upstream = Upstream(settings.source, options)
        self._peer: Peer | None = None
        self._stepper: Stepper | None = None
        if options.tokenizer:
            self.tokenizer, config = _load_tokenizer(options.tokenizer)
            context_length = getattr(config, "max_position_embeddings", None) or 2**20
            self.architecture = read_architecture(config) | {"max_length": context_length}
            self._rows = Rows(self._upstream, self.tokenizer)
            self._stepper = Stepper(self.tokenizer, settings, context_length, self._read_row)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        try:
            await self._detect()
        except GatewayError as error:
            logger.warning("%s will be tried again when needed. %s", self._upstream.name, error)
        try:
            yield
        finally:
            await self._upstream.connections.close()

    async def healthy(self) -> bool:
        return await self._upstream.answers()

    async def claims(self, generation: Generation) -> Set[str]:
        profile, fields = (await self._detect()).profile, generation.fields
        honoured = (profile.honours | profile.translates) - {
            token_events.FIELD,
            *token_events.READERS,
        }
        if not isinstance(generation.prompt, Chat):
            if profile.scores_prompts and not profile.has_plugins and fields.get("echo"):
                # Only the server can tell where the prompt's logprobs end and the reply's begin.
                honoured |= {"echo", "logprobs"}
            if not profile.formats_completions and "response_format" not in self._options.native:
                honoured -= {"response_format"}
        if fields.get("echo") and fields.keys() & token_events.READERS:
            honoured -= {"echo", "logprobs"}  # Its echo would pass for tokens of the reply.
        return fields.keys() & honoured

    def steps(self, generation: Generation, decoding: Decoding) -> bool:
        return bool(decoding.search or decoding.processors)

    @asynccontextmanager
    async def generate(
        self, generation: Generation, decoding: Decoding
    ) -> AsyncIterator[AsyncIterator[Event]]:
        try:
            async with self._start(generation, decoding, await self._detect()) as events:
                yield events
        except GatewayError as error:
            if error.status == 502:  # It may have been restarted with another model.
                self._peer = None
            is_refusal = type(error) is RequestError and "logprobs" in str(error)
            if is_refusal and decoding.search:  # As older releases of trtllm-serve do.
                reason = "a search needs logprobs, and the server's completions refuse them"
                raise UnsupportedError(decoding.param, reason) from None
            raise

    def close(self) -> None:
        if self._stepper:
            self._stepper.close()

    def _start(
        self, generation: Generation, decoding: Decoding, peer: Peer
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        if isinstance(generation.prompt, Texts):
            check_ids(generation.prompt, peer, self.tokenizer)
            ask = embed if generation.prompt.query is None else rerank
            return aclosing(ask(generation.prompt, generation.native, peer, self._upstream))
        if generation.cache_isolation == "salt" and not peer.profile.takes_salt:
            raise UnsupportedError("cache_salt", "the server cannot keep cached prefixes apart")
        if not self.steps(generation, decoding):
            return self._pass_on(generation, peer)
        if not self._stepper:
            raise UnsupportedError(decoding.param, "the server lacks the plugin behind it")
        if generation.native or not generation.renders_here:
            raise UnsupportedError(decoding.param, "it cannot join the fields that the server has")
        self._rows.check(generation, decoding, peer)
        return self._stepper.generate(generation, decoding)

    @asynccontextmanager
    async def _pass_on(
        self, generation: Generation, peer: Peer
    ) -> AsyncIterator[AsyncIterator[Event]]:
        path = "chat/completions" if isinstance(generation.prompt, Chat) else "completions"
        reader = ReplyReader(generation, peer.profile, self._upstream)
        async with AsyncExitStack() as stack:
            try:
                response = await self._send(stack, path, generation, peer)
            except RequestError as error:
                raise recognised(error, "prompt" if path == "completions" else "messages") from None
            yield await stack.enter_async_context(aclosing(reader.events(response)))

    async def _send(
        self, stack: AsyncExitStack, path: str, generation: Generation, peer: Peer
    ) -> httpx.Response:
        body = write_body(generation, peer)
        if peer.profile.name == "ollama":
            body = await within_context(body, self._upstream)
        try:
            return await stack.enter_async_context(self._upstream.call(path, body))
        except RequestError as error:
            can_be_open = isinstance(generation.prompt, Chat) or peer.profile.no_limit
            if not (generation.sampling.max_tokens and can_be_open and has_too_long_a_reply(error)):
                raise
        # As on a local model, the reply then ends where the context does.
        sampling = generation.sampling.model_copy(update={"max_tokens": None})
        return await self._send(stack, path, replace(generation, sampling=sampling), peer)

    async def _detect(self) -> Peer:
        if not self._peer:
            self._peer = peer = await detect(self._upstream, self._options)
            if peer.context_length:
                self.architecture = {**self.architecture, "max_length": peer.context_length}
            logger.info(
                "%s: profile %s, model %r", self._upstream.name, peer.profile.name, peer.model
            )
        return self._peer

    async def _read_row(self, tokens: list[int], count: int, scope: str) -> list[Logits]:
        return [await self._rows.read(await self._detect(), tokens, scope)]


def _load_tokenizer(source: str) -> tuple[Tokenizer, Any]:
    if not find_spec("transformers"):
        raise SettingError(("options", "tokenizer"), "this needs `pip install transformers`.")
    from gateway_common.vocabulary import load_tokenizer

    return load_tokenizer(expanduser(source), trust_remote_code=False)

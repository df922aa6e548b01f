"""One request and its response, as a dialect sees them. The core's dialects and plugins' alike."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import KW_ONLY, dataclass
from hashlib import sha256
from typing import Any, Generic, Literal
from urllib.parse import quote

from gateway.api.aliases import Spellings, respell
from gateway.api.body import BodyReader
from gateway.api.known_fields import FEATURES, asks_for_nothing
from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.api.openai.request import GenerationRequest
from gateway.api.writer import FRAMINGS, Writer
from gateway.context import current_request
from gateway.core import Core
from gateway.errors import GatewayError, RequestError
from gateway.generation import Chat, Generation
from gateway.models.model import Model
from gateway.request.attempt import Reply
from gateway.request.limits import require_within
from gateway.utils.concurrency import run_all
from gateway.utils.validation import ModelT

OMITTED_BYTES = 1024
MOST_COUNTED_TOKENS = 2**18


@dataclass(frozen=True)
class Exchange(Generic[ModelT]):
    body: ModelT
    fields: dict[str, Any]
    """The plugins' fields, for `Generation.fields`."""
    key: str | None
    """The name of the API key that the client gave. None if there are none."""
    arrived_at: float
    """By `time.monotonic`, before the body was read."""
    _gateway: Core
    _writer: Writer

    @property
    def key_digest(self) -> str:
        """Marks what a key stores. Unlike a name, it never passes to another key."""
        if not (key := current_request().key):
            return ""
        return sha256(f"gateway key {key.key.get_secret_value()}".encode()).hexdigest()

    @asynccontextmanager
    async def generate(self, *generations: Generation) -> AsyncIterator[list[Reply]]:
        """Starts them all, or raises. Leaving cancels what is left of them."""
        async with AsyncExitStack() as stack:
            replies = await run_all(
                stack.enter_async_context(self._gateway.generate(each)) for each in generations
            )
            if len(replies) > 1:  # The model's defaults and the plugins may have raised them.
                asked = (reply.generation.sampling for reply in replies)
                choices = sum(sampling.best_of or sampling.n for sampling in asked)
                require_within(self._gateway.settings.limits, "batch_size", choices, "prompt")
            ways = ",".join(dict.fromkeys(f"{each.model.backend}/{each.way}" for each in replies))
            self._writer.headers.append((b"x-gateway-path", quote(ways, safe="/,").encode()))
            yield replies

    def prepare(
        self, generation: Generation
    ) -> AbstractAsyncContextManager[tuple[Generation, Model]]:
        """Yields it as its model would be given it, and that model. Nothing is generated."""
        return self._gateway.prepare(generation)

    async def count_tokens(self, generation: Generation) -> int:
        """How many tokens a chat's prompt would have. That may be more than the context."""

        def count(chat: Chat, model: Model) -> int:
            limit = max(MOST_COUNTED_TOKENS, model.context_length or 0)
            if model.require_tokenizer("model").exceeds(model.render(chat), limit):
                message = f"messages: this route counts up to {limit} tokens."
                raise RequestError(message, param="messages", code="limit_exceeded")
            return len(model.encode(chat))

        async with self.prepare(generation) as (prepared, model):
            assert isinstance(prepared.prompt, Chat)
            return await asyncio.to_thread(count, prepared.prompt, model)

    def read_chat(self, body: dict[str, Any]) -> Generation:
        """What a body for /v1/chat/completions asks for. A dialect can translate into one."""
        return self._read(ChatRequest, body)

    def read_translation(self, body: dict[str, Any]) -> Generation:
        """As `read_chat`, with the fields that the route's own body does not declare.

        Those that `body` has too, even as None, are refused. With a `prompt`, it is a completion.
        """
        further = dict(self.body.model_extra or {})
        for name in further.keys() & body.keys():
            if name in FEATURES and asks_for_nothing(name, further.pop(name)):
                continue
            raise RequestError(f"Unknown field '{name}'.", param=name, code="unknown_parameter")
        is_chat = body.get("prompt") is None
        return self._read(ChatRequest if is_chat else CompletionRequest, body | further)

    @contextmanager
    def naming(self, spellings: Spellings) -> Iterator[None]:
        """Renames the field in an error: from a regex for the start of its path, as in `re.sub`."""
        try:
            yield
        except GatewayError as error:
            respell(error, spellings)
            raise

    def omit(self, *names: str) -> None:
        """Says, in a header and in the log, which of the client's offers were not taken up."""
        if listed := quote(",".join(dict.fromkeys(names)), safe=",")[:OMITTED_BYTES]:
            current_request().log_fields["omitted"] = listed
            self._writer.headers.append((b"x-gateway-omitted", listed.encode()))

    async def send(self, data: object) -> None:
        """The whole response, as JSON."""
        await self._writer.json(data)

    @asynccontextmanager
    async def stream(
        self, framing: Literal["sse", "data", "typed", "ndjson", "nul"] = "sse"
    ) -> AsyncIterator[Callable[[object], Awaitable[None]]]:
        """Yields a function that sends JSON as a server-sent event, as a line, or before a NUL.

        "sse" ends with `[DONE]`. "data" does not, nor "typed", which names events by their `type`.
        """
        seconds = self._gateway.settings.server.keep_alive_seconds
        async with self._writer.stream(FRAMINGS[framing], seconds):
            yield self._writer.frame

    def _read(self, kind: type[GenerationRequest], body: dict[str, Any]) -> Generation:
        settings, declared = self._gateway.settings, self._gateway.fields[kind.dialect]
        ignore = settings.server.unknown_fields == "ignore"
        reader = BodyReader(kind, declared, settings.limits, ignore_unknown=ignore)
        request, fields = reader.validate(body)
        [generation] = request.generations(fields)
        return generation


@dataclass(frozen=True)
class Endpoint(Generic[ModelT]):
    """A route. The core reads its body, shapes its errors, and cancels it on a disconnect."""

    path: str
    body: type[ModelT]
    respond: Callable[[Exchange[ModelT]], Awaitable[None]]
    dialect: str | None = None
    """Whose plugins' fields it also takes: "chat" or "completions"."""
    _: KW_ONLY
    method: Literal["POST", "GET", "DELETE"] = "POST"
    """Except for a POST, `body` is read from the strings of the path and the query."""
    error_body: Callable[[GatewayError], dict[str, Any]] | None = None
    """The JSON for any error on this route. By default it is OpenAI's."""

"""One request and its response, as a dialect sees them. The core's dialects and plugins' alike."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, BinaryIO, Generic, Literal, TypeAlias

from pydantic_core import core_schema

from gateway.context import current_request, omit
from gateway.errors import GatewayError
from gateway.generation import Generation
from gateway.model import Model
from gateway.server import Reply
from gateway.utils.validation import ModelT

Framing: TypeAlias = Literal["sse", "data", "typed", "ndjson", "nul"]
Send: TypeAlias = Callable[[object], Awaitable[None]]


@dataclass(frozen=True)
class Upload:
    """The type of a form's field that is a file. It is closed when the response ends."""

    name: str
    file: BinaryIO

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        message = "should be a file"
        own = core_schema.is_instance_schema(cls)
        return core_schema.custom_error_schema(own, "file", custom_error_message=message)

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: object) -> dict[str, str]:
        return {"type": "string", "format": "binary"}


@dataclass(frozen=True)
class Exchange(ABC, Generic[ModelT]):
    body: ModelT
    fields: dict[str, Any]
    """The plugins' fields, for `Generation.fields`."""
    key: str | None
    """The name of the API key that the client gave. None if there are none."""
    arrived_at: float
    """By `time.monotonic`, before the body was read."""

    @property
    def key_digest(self) -> str:
        """Marks what a key stores. Unlike a name, it never passes to another key."""
        return current_request().caller.digest

    @contextmanager
    def naming(self, spellings: Mapping[str, str]) -> Iterator[None]:
        """Renames the field in an error: see `GatewayError.respell`."""
        current_request().names = spellings
        try:
            yield
        except GatewayError as error:
            error.respell(spellings)
            raise

    @abstractmethod
    def generate(self, *generations: Generation) -> AbstractAsyncContextManager[list[Reply]]:
        """Starts them all, or raises. Leaving cancels what is left of them."""

    @abstractmethod
    def prepare(
        self, generation: Generation
    ) -> AbstractAsyncContextManager[tuple[Generation, Model]]:
        """Yields it as its model would be given it, and that model. Nothing is generated."""

    @abstractmethod
    async def count_tokens(self, generation: Generation) -> int:
        """How many tokens a chat's prompt would have. That may be more than the context."""

    @abstractmethod
    def with_fields(
        self, generation: Generation, own: Mapping[str, Any] = {}, refused: Collection[str] = ()
    ) -> Generation:
        """Adds what the body's undeclared fields, and `own`, mean in a chat or a completion.

        It refuses those in `refused`, those that the generation has given in its own way, and those
        whose results only OpenAI's layout has a place for.
        """

    @abstractmethod
    def read_chat(self, body: dict[str, Any]) -> Generation:
        """What a body for /v1/chat/completions asks for. A dialect can translate into one."""

    @abstractmethod
    def read_translation(self, body: dict[str, Any]) -> Generation:
        """As `read_chat`, with the fields that the route's own body does not declare.

        Those that `body` has too, even as None, are refused. With a `prompt`, it is a completion.
        """

    omit = staticmethod(omit)

    @abstractmethod
    def allow(self, seconds: float) -> None:
        """Adds to `limits.request_seconds`, for work that is known to be long."""

    def note_error(self, error: GatewayError) -> None:
        """For the log, where a dialect reports it in events of its own."""
        current_request().log_fields["error"] = error.code or error.status

    @abstractmethod
    async def send(self, data: object, media_type: str | None = None) -> None:
        """The whole response: JSON, or with a `media_type`, a text, bytes or a stream of bytes."""

    @abstractmethod
    def stream(
        self, framing: Framing = "sse", keep_alive: Callable[[], object] | None = None
    ) -> AbstractAsyncContextManager[Send]:
        """Yields a function that sends JSON as a server-sent event, as a line, or before a NUL.

        "sse" ends with `[DONE]`. "data" does not, nor "typed", which names events by their `type`.
        `keep_alive` makes a frame for a silent stream, in place of a comment.
        """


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
    """`body` is read from the path and the query, except for a POST with fields beyond its path."""
    error_body: Callable[[GatewayError], dict[str, Any]] | None = None
    """The JSON for any error on this route. By default it is OpenAI's."""
    is_lenient: bool = False
    """For an API that only programs speak. What is unknown is then left out and named."""
    content: Literal["json", "tensors", "form"] | None = None
    """The kind of body. "tensors" is JSON with `prompt_embeds`, and is the default for that."""
    max_bytes: int | None = None
    """By default, the server's limit for that kind."""
    is_batchable: bool = False
    """Whether a batch may call it. Its whole reply must be JSON."""

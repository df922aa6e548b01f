"""Who the current request is from. It follows the request into every task, a plugin's included."""

import hashlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import SecretStr

from gateway.errors import GatewayError
from gateway.events import Progress
from gateway.settings.schema import ApiKey

MOST_OMITTED, LONGEST_NAME = 64, 128


@dataclass(frozen=True)
class Caller:
    """The API key that a request came with."""

    name: str | None = None
    """None if there is no key."""
    digest: str = ""
    """Marks what a key stores. Unlike a name, it never passes to another key."""

    @classmethod
    def of(cls, key: ApiKey) -> Self:
        secret = key.key.get_secret_value()
        digest = hashlib.sha256(f"gateway key {secret}".encode()).hexdigest()
        return cls(key.name, secret if isinstance(key, KeyWithoutSecret) else digest)


class KeyWithoutSecret(ApiKey):
    """For a model's own process. Its caller's digest stands in the secret's place."""

    @classmethod
    def of(cls, key: ApiKey) -> "KeyWithoutSecret":
        fields: dict[str, Any] = {**dict(key), "key": SecretStr(Caller.of(key).digest)}
        return cls.model_construct(**fields)


@dataclass(eq=False)
class RequestContext:
    request_id: str
    key: ApiKey | None = None
    caller: Caller = Caller()
    is_admin: bool = False
    is_trusted: bool = False
    """Its `key` is not looked up: it is the operator's work, or a front has just checked it."""
    is_flex: bool = False
    """Its generations give way to all others."""
    is_admitted: bool = False
    """Its later generations may then start, even past its key's budget or during a drain."""
    log_fields: dict[str, Any] = field(default_factory=dict)
    """For the request's line in the log."""
    finished: list[AsyncExitStack] = field(default_factory=list)
    """What its finished generations hold. It is let go before the next write to the client."""
    error_body: Callable[[GatewayError], dict[str, Any]] | None = None
    """The shape of its route's errors, if that is not OpenAI's."""
    omitted: dict[str, None] = field(default_factory=dict)
    """What the client offered and the server left out, in order."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The client's names for fields that may be left out."""
    ended_by: GatewayError | None = None
    cancel: Callable[[], object] | None = None
    """Stops the work on its reply."""
    prefills: dict[object, Progress] = field(default_factory=dict)
    """For each of its prompts that has begun."""
    on_progress: Callable[[Progress], Awaitable[None]] | None = None

    @property
    def progress(self) -> Progress | None:
        if not (every := self.prefills.values()):
            return None
        return Progress(
            total=sum(each.total for each in every),
            cache=sum(each.cache for each in every),
            processed=sum(each.processed for each in every),
            time_ms=max(each.time_ms for each in every),
        )

    async def note_progress(self, prompt: object, progress: Progress) -> None:
        self.prefills[prompt] = progress
        if self.on_progress:
            await self.on_progress(self.progress or progress)

    def end(self, error: GatewayError) -> None:
        self.ended_by = error
        if self.cancel:
            self.cancel()

    def count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self.log_fields[name] = self.log_fields.get(name, 0) + amount

    def cache_scope(self, salt: str, *, shared: bool) -> str:
        """Engines and other servers see it, so it must tell nothing, and not be guessed."""
        secret = "" if shared or not self.key else self.key.key.get_secret_value()
        both = f"gateway cache {len(secret)} {secret}{salt}".encode()
        return hashlib.sha256(both).hexdigest() if secret or salt else ""


OWN_CONTEXT = "gateway.context"
"""In the scope of a request that the server makes of itself, which needs no header to say whose."""
CURRENT_REQUEST: ContextVar[RequestContext] = ContextVar("request")


def current_request() -> RequestContext:
    """Outside a request, one that has no key."""
    return CURRENT_REQUEST.get(None) or RequestContext("")


def current_caller() -> Caller:
    """For a hook, a route, or a coroutine that a processor or a search has the engine await."""
    return current_request().caller


@contextmanager
def within(context: RequestContext) -> Iterator[None]:
    token = CURRENT_REQUEST.set(context)
    try:
        yield
    finally:
        CURRENT_REQUEST.reset(token)


def omit(*names: str) -> None:
    """Names what the client offered and the server left out, in a header and in the log."""
    context = current_request()
    for name in names:
        if len(context.omitted) < MOST_OMITTED:
            context.omitted[context.names.get(name, name)[:LONGEST_NAME]] = None

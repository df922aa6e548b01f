"""Who the current request is from. It follows the request into every task, a plugin's included."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from gateway.errors import GatewayError
from gateway.events import Progress
from gateway.settings.schema import ApiKey

MOST_OMITTED, LONGEST_NAME = 64, 128


@dataclass(eq=False)
class RequestContext:
    request_id: str
    key: ApiKey | None = None
    is_admin: bool = False
    log_fields: dict[str, Any] = field(default_factory=dict)
    """For the request's line in the log."""
    finished: list[AsyncExitStack] = field(default_factory=list)
    """What its finished generations hold. It is let go before the next write to the client."""
    error_body: Callable[[GatewayError], dict[str, Any]] | None = None
    """The shape of its route's errors, if that is not OpenAI's."""
    spellings: dict[str, str] = field(default_factory=dict)
    """The aliases that the client gave, as `GatewayError.respell` takes them."""
    omitted: dict[str, None] = field(default_factory=dict)
    """What the client offered and the server left out, in order."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The client's names for fields that may be left out."""
    ended_by: GatewayError | None = None
    cancel: Callable[[], object] | None = None
    """Stops the work on its reply."""
    resolved: dict[tuple[str, str], tuple[str | None, Sequence[Any]]] = field(default_factory=dict)
    """The adapter and the models that a name last meant, by a generation's `request_id` too."""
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


CURRENT_REQUEST: ContextVar[RequestContext] = ContextVar("request")


def current_request() -> RequestContext:
    """Outside a request, as in a `Pipeline`, one that may use any model."""
    return CURRENT_REQUEST.get(None) or RequestContext("")


def omit(*names: str) -> None:
    """Names what the client offered and the server left out, in a header and in the log."""
    context = current_request()
    for name in names:
        if len(context.omitted) < MOST_OMITTED:
            context.omitted[context.names.get(name, name)[:LONGEST_NAME]] = None

"""What a front and a replica send each other. Both run the same release, so it is pickled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from gateway import errors
from gateway.backend import Capabilities
from gateway.context import Caller, KeyWithoutSecret, RequestContext, current_request
from gateway.events import Event, Progress
from gateway.generation import Generation
from gateway.plugins.attribution import to_gateway_error
from gateway.server import Way

ATTRIBUTES = {
    "param",
    "code",
    "status",
    "retry_after",
    "is_clients_spelling",
    "tokens",
    "limit",
    "_reason",
    "path",
    "problem",
}


@dataclass(frozen=True)
class Description:
    backend: str
    capabilities: Capabilities
    architecture: Mapping[str, float]
    tokenizer: Mapping[str, Any] | None
    """Its fields, but for `encode`."""


@dataclass
class Job:
    generation: Generation
    key: KeyWithoutSecret | None

    @classmethod
    def of(cls, generation: Generation) -> Self:
        key = current_request().key
        return cls(generation, KeyWithoutSecret.of(key) if key else None)

    def context(self) -> RequestContext:
        caller = Caller.of(self.key) if self.key else Caller()
        return RequestContext(self.generation.request_id, self.key, caller, is_trusted=True)


@dataclass(frozen=True)
class Accepted:
    way: Way
    sampling: Mapping[str, Any]
    """Its numbers, as the plugins have left them. The reply's layout depends on `n`."""
    omitted: tuple[str, ...]


@dataclass(frozen=True)
class Failure:
    """An error as data. Ours do not all survive pickling, and Ray would wrap them in its own."""

    kind: type[Exception]
    message: str
    attributes: Mapping[str, Any]

    @classmethod
    def of(cls, error: Exception) -> Self:
        if not isinstance(error, errors.StartupError):
            error = to_gateway_error(error, "The model's process")
        kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
        own = {name: value for name, value in vars(error).items() if name in ATTRIBUTES}
        return cls(kind, str(error), own)

    def error(self) -> Exception:
        error = self.kind.__new__(self.kind, self.message)
        vars(error).update(self.attributes)
        return error


def unless_failure(answer: Any) -> Any:
    if isinstance(answer, Failure):
        raise answer.error()
    return answer


Update: TypeAlias = Accepted | Progress | Event | Failure

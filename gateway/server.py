"""A running server and its replies, as hooks see them."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias
from uuid import uuid4

from gateway.backend import Runner
from gateway.context import RequestContext, within
from gateway.errors import GatewayError
from gateway.events import Event, Usage
from gateway.generation import Generation
from gateway.model import Model

if TYPE_CHECKING:
    from httpx import Response

Way: TypeAlias = Literal["native", "stepped"]


@dataclass(frozen=True)
class Reply:
    generation: Generation
    """With the model's defaults and the plugins' changes."""
    model: Model
    way: Way
    events: AsyncIterator[Event]

    @property
    def model_name(self) -> str:
        """What to tell the client: the adapter's, if there is one."""
        return self.generation.adapter or self.model.name


@dataclass
class Outcome:
    """How a generation ended."""

    usage: Usage | None = None
    """For one that did not finish, as far as it came. None if it used nothing that is known."""
    error: GatewayError | None = None
    seconds: float = 0.0
    """These two count the wait for the model."""
    first_token_seconds: float | None = None
    finish_reasons: list[str] = field(default_factory=list)
    is_complete: bool = False
    """If not, and there is no error, its reader left."""


class Gateway(ABC):
    """A running server, as hooks see it."""

    models: Sequence[Model]
    public_paths: set[str]
    """Anyone may GET these. Every other route needs a key, if there are any."""
    state: Literal["starting", "serving", "draining"]
    is_server: bool = False
    """False in a pipeline, in a command such as `gateway batch`, and in a model's own process."""
    batch_routes: Mapping[str, Mapping[str, Any]]
    """Those that a batch may call, each with the fields that make its reply whole."""

    @abstractmethod
    async def post(
        self, path: str, body: Mapping[str, Any], *, is_flex: bool = False
    ) -> "Response":
        """Calls one of the server's routes as the current caller, outside its key's rate limits."""

    @abstractmethod
    def generate(self, generation: Generation) -> AbstractAsyncContextManager[Reply]:
        """Entering validates the request and starts it. Leaving cancels what is left of it."""

    @abstractmethod
    def open_runner(self, name: str) -> AbstractContextManager[Runner | None]:
        """Loads a configured model again, for a plugin to run by itself. Enter it on a thread.

        It gives None for a model that has no runner, such as a remote one.
        """

    @abstractmethod
    def model_names(self) -> list[str]:
        """Those that the current request may use, the routes' included."""

    @abstractmethod
    def find_model(self, name: str) -> Model | None:
        """None for a name that a plugin answers to. Refuses one that the request may not use."""

    @abstractmethod
    async def refresh_models(self, name: str | None = None) -> None:
        """Looks for new or changed models on disk. If `name` is loaded, it does not wait."""

    @abstractmethod
    async def pull(self, source: str) -> None:
        """Downloads it from the hub, unless it is served. That needs an admin, and `--all`."""

    @abstractmethod
    async def unload(self, model: Model) -> None:
        """Its requests have `drain_seconds` to end."""

    @abstractmethod
    async def forget(self, request_id: str) -> None:
        """Deletes a generation's saved prompts from the disk, and keeps them from being written."""

    @abstractmethod
    def allowed_models(self) -> Sequence[str] | None:
        """The `models` of the current request's API key. None if it may use all."""

    @abstractmethod
    def acting_as(self, digest: str) -> AbstractContextManager[None]:
        """For work outside a request: it has the rights and the cache scope of this caller."""

    def acting_as_operator(self) -> AbstractContextManager[None]:
        """For a plugin's own work, such as a warm-up: it may use any model."""
        return within(RequestContext(uuid4().hex, is_admin=True, is_trusted=True))

    @abstractmethod
    def may_monitor(self) -> bool:
        """Whether the current request's API key has `metrics: true`."""

    @abstractmethod
    def require_admin(self) -> None:
        """Refuses the current request, unless it is an admin's."""

"""Every hook. A hook runs once for an app, a model or a request, and never for a token.

An implementation takes only the arguments that it wants, and returns None to stand aside. Those
that take a `generation` run on the event loop, and may be `async`.
"""

# mypy: disable-error-code="empty-body"

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy
from pydantic import BaseModel

from gateway.backend import Backend
from gateway.decoding.drafts import BatchDrafter
from gateway.decoding.processors import LogitsProcessor
from gateway.decoding.search import Drafter, Search
from gateway.events import Transform
from gateway.exchange import Endpoint
from gateway.features import KnownField
from gateway.generation import Generation
from gateway.local_models import LocalModel
from gateway.media import Document, Image
from gateway.model import Model
from gateway.outline import Constraint
from gateway.server import Gateway, Outcome

if TYPE_CHECKING:
    from fastapi import FastAPI

hookspec = pluggy.HookspecMarker("gateway")
hookimpl = pluggy.HookimplMarker("gateway")


@hookspec
def gateway_backend() -> Backend | None:
    """Register a backend."""


@hookspec
def gateway_request_fields(dialect: str) -> type[BaseModel] | None:
    """Declare fields for "chat" or "completions". They arrive in `generation.fields`."""


@hookspec
def gateway_known_fields() -> Mapping[str, KnownField] | None:
    """Say what becomes of a vendor's fields on a route where no plugin declares them."""


@hookspec
def gateway_pipeline_methods() -> Mapping[str, Callable[..., Any]] | None:
    """Add methods to `Pipeline`. Each takes the pipeline first, and may `post` to any route."""


@hookspec
def gateway_endpoints() -> Sequence[Endpoint[Any]] | None:
    """Add a dialect: routes whose bodies, errors and cancellation the core handles."""


@hookspec
def gateway_routes(app: "FastAPI", gateway: Gateway) -> None:
    """Add routes, or middleware that guards every route."""


@hookspec
def gateway_lifespan(gateway: Gateway) -> AbstractAsyncContextManager[object] | None:
    """Return a context that is entered before the first request, and left after the last."""


@hookspec
def gateway_reload(settings: BaseModel) -> None:
    """Take this plugin's own `Settings`, which have changed. Without it, they need a restart."""


@hookspec
def gateway_model_lifespan(model: Model) -> AbstractContextManager[object] | None:
    """Return a context that is entered when a model has loaded, and left before it unloads."""


@hookspec
def gateway_local_models(folder: Path | None, name: str | None) -> Sequence[LocalModel] | None:
    """List the models in a store on this machine, or else those in a folder.

    With a `name`, a source is being looked up. Other models may then be left out, and a folder that
    is itself one model lists none.
    """


@hookspec
def gateway_model_names(configured: Sequence[str]) -> Sequence[str] | None:
    """Add to the list of models the names that this plugin's `gateway_choose_model` answers to."""


@hookspec(firstresult=True)
def gateway_find_file(file_id: str, max_bytes: int) -> Document | None:
    """Supply the name and the data of a file that the caller has stored. It may be `async`."""


@hookspec(firstresult=True)
def gateway_read_document(document: Document) -> Sequence[str | Image] | None:
    """Supply what the model should read in place of a file in a chat. It may be `async`."""


@hookspec(firstresult=True)
def gateway_choose_model(generation: Generation, models: Sequence[Model]) -> Sequence[Model] | None:
    """List the models to try, in order. The default goes by `generation.model`.

    A model that refuses or fails before the client is sent anything gives way to the next.
    """


@hookspec
def gateway_prepare(generation: Generation, model: Model, renders_here: bool) -> Generation | None:
    """Return a changed generation, which later plugins then see, or raise `RequestError`.

    One that takes `renders_here` waits until it is settled who applies the chat template.
    """


@hookspec
def gateway_logits_processor(
    generation: Generation, model: Model
) -> LogitsProcessor | list[LogitsProcessor] | None:
    """Supply processors. By default they run after the penalties, and before the temperature."""


@hookspec(firstresult=True)
def gateway_compile(
    constraint: Constraint, generation: Generation, model: Model
) -> LogitsProcessor | None:
    """Supply a processor that follows one constraint of `generation.outline`, from its start."""


@hookspec
def gateway_search(generation: Generation, model: Model) -> Search | None:
    """Replace the search, which is sampling. A request that gets two is refused."""


@hookspec(firstresult=True)
def gateway_drafter(generation: Generation, model: Model) -> Drafter | BatchDrafter | None:
    """Supply a source of draft tokens, for one pass to verify against its own draws."""


@hookspec
def gateway_transform(generation: Generation, model: Model) -> Transform | None:
    """Supply an async generator function that rewrites the events. Later plugins see its output."""


@hookspec
def gateway_finished(generation: Generation, model: Model, outcome: Outcome) -> None:
    """Observe the end of a generation on a model, even one that was refused."""


@hookspec
def gateway_responded(route: str | None, status: int, seconds: float) -> None:
    """Observe the end of an HTTP request. One that reached no route has None."""

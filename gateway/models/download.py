"""Downloads a model that a request has named, while the server goes on serving."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from gateway.errors import RequestError, SettingError, StartupError, suggest
from gateway.models.budget import Load, loading
from gateway.models.plan import ModelPlan
from gateway.server import Gateway
from gateway.settings.schema import ModelSettings
from gateway.utils.concurrency import on_a_thread

HUB_ID = re.compile(
    r"((hf|huggingface)\.co/)?(?P<id>\w[\w.-]{0,95}/\w[\w.-]{0,95}(:[\w.-]{1,99})?)"
)


def model_to_pull(gateway: Gateway, source: str, *, is_open: bool) -> ModelSettings | None:
    """None if it is served already. A server `is_open` if it offers every model on the machine."""
    try:
        model = gateway.find_model(source)
    except RequestError as error:
        if error.code != "model_not_found":
            raise
    else:
        if not (model and is_open):
            return None
        # On an open server, the alias "*" must not hide that a model is missing.
        if source in ("default", model.name, *model.settings.aliases, *model.settings.adapters):
            return None
    found = HUB_ID.fullmatch(source)
    if not found or os.path.lexists(found["id"]):  # A request must not name a path or a URL.
        hint = suggest(source, gateway.model_names())
        message = (
            f"There is no model '{source}'. {hint} Only a hub id can be pulled here, such as "
            "hf.co/OWNER/REPOSITORY. For Ollama's registry, use Ollama's own server."
        )
        raise RequestError(message, param="model", code="model_not_found", status=404)
    gateway.require_admin()
    if not is_open or gateway.allowed_models() is not None:
        raise RequestError(
            "Pulling needs `gateway serve --all`, and a key that may use every model."
        )
    return ModelSettings(source=found["id"])


async def download(plan: ModelPlan, load: Load) -> None:
    @contextmanager
    def fetching() -> Iterator[None]:
        with loading(replace(load, is_download=True)):
            plan.fetch()
        yield

    try:
        async with on_a_thread(fetching()):
            pass
    except StartupError as error:
        raise RequestError(
            error.problem if isinstance(error, SettingError) else str(error)
        ) from None

"""Downloads a model that a request has named, while the server goes on serving."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from gateway.errors import RequestError, SettingError, StartupError
from gateway.models.budget import Load, loading
from gateway.models.plan import ModelPlan
from gateway.settings.schema import ModelSettings
from gateway.utils.concurrency import on_a_thread

HUB_ID = re.compile(
    r"((hf|huggingface)\.co/)?(?P<id>\w[\w.-]{0,95}/\w[\w.-]{0,95}(:[\w.-]{1,99})?)"
)


def from_the_hub(source: str) -> ModelSettings:
    """A request must not make the server read a path or a URL."""
    found = HUB_ID.fullmatch(source)
    if not found or os.path.lexists(found["id"]):
        raise RequestError("Only a hub id can be pulled, such as hf.co/owner/repository:Q4_K_M.")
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

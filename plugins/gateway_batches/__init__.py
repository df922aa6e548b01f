"""Files and batches, as OpenAI's and Anthropic's SDKs call them."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from gateway import (
    Document,
    Endpoint,
    Gateway,
    RequestError,
    current_caller,
    hookimpl,
    state_directory,
)
from gateway_batches.batch_routes import BatchRoutes, Service
from gateway_batches.database import Database
from gateway_batches.file_routes import FileRoutes
from gateway_batches.files import Files
from gateway_batches.message_routes import MessageRoutes
from gateway_batches.runner import BatchRunner
from gateway_batches.store import Batches


class FilesAndBatches:
    class Settings(BaseModel):
        path: str | None = Field(None, min_length=1)
        max_age_seconds: int = Field(30 * 86400, ge=1, le=10**10)
        file_bytes: int = Field(2**29, ge=1)
        bytes_per_key: int = Field(2**32, ge=1)
        lines_at_once: int = Field(64, ge=1)

    def __init__(self, settings: Settings) -> None:
        path = Path(os.path.expanduser(settings.path or state_directory() / "files.db")).absolute()
        self._settings, self._database = settings, Database(path)
        self._files = Files(self._database, settings.bytes_per_key)
        self._file_routes = FileRoutes(self._files, settings.max_age_seconds)
        self._batch_routes = BatchRoutes(), MessageRoutes()

    @hookimpl
    def gateway_endpoints(self) -> list[Endpoint[Any]]:
        own = self._file_routes.endpoints(self._settings.file_bytes)
        return own + [endpoint for each in self._batch_routes for endpoint in each.endpoints()]

    @hookimpl
    @asynccontextmanager
    async def gateway_lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        batches, locks = Batches(self._database, self._files), Path(f"{self._database.path}-locks")
        runner = BatchRunner(gateway, batches, self._files, locks, self._settings.lines_at_once)
        for routes in self._batch_routes:
            routes.service = Service(batches, self._file_routes, gateway, runner)
        async with self._database.opened():
            # A pipeline, a command or a model's own process must not take up a server's batches.
            running = [asyncio.create_task(runner.run())] if gateway.is_server else []
            try:
                yield
            finally:
                for task in running:
                    task.cancel()
                await asyncio.gather(*running, return_exceptions=True)

    @hookimpl
    async def gateway_find_file(self, file_id: str, max_bytes: int) -> Document | None:
        if not (file := await self._files.find(current_caller().digest, file_id)):
            return None
        if file.size > max_bytes:
            message = "with it, the request is over this server's limits.document_bytes"
            raise RequestError(message, code="limit_exceeded")
        data = b"".join([block async for block in self._files.content(file.id)])
        return Document(name=file.name, data=data)

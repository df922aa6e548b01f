"""OpenAI's `/v1/batches`."""

import asyncio
import secrets
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from gateway import Endpoint, Exchange, Gateway, GatewayError, RequestError, RequestObject
from gateway_batches.file_routes import Expiry, FileRoutes, One, after, as_page
from gateway_batches.runner import BatchRunner
from gateway_batches.store import Batch, Batches, Json
from gateway_batches.validation import submit

TIMES = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")
Label = Annotated[str, Field(max_length=512)]


class NewBatch(RequestObject):
    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"] = Field(
        "24h", description="A batch here never runs out of time."
    )
    metadata: dict[Label, Label] | None = Field(None, max_length=16)
    output_expires_after: Expiry | None = None


class BatchPage(BaseModel):
    after: str = ""
    limit: int = Field(20, ge=1, le=100)


@dataclass
class Service:
    """What both vendors' routes do with batches."""

    batches: Batches
    files: FileRoutes
    gateway: Gateway
    runner: BatchRunner

    async def create(self, batch: Batch, content: AsyncIterator[bytes]) -> None:
        if batch.endpoint not in self.gateway.batch_routes:
            message = f"endpoint: should be one of {', '.join(self.gateway.batch_routes)}."
            raise RequestError(message, param="endpoint")
        try:
            with tempfile.TemporaryFile() as lines:
                async for block in content:
                    await asyncio.to_thread(lines.write, block)
                await submit(self.gateway, self.batches, batch, lines)
        except OSError as error:
            message = f"The server cannot hold the batch in its temporary folder: {error.strerror}."
            raise GatewayError(message, code="storage_full", status=507) from None
        self.runner.wake()

    async def find(self, exchange: Exchange[One], prefix: str) -> Batch:
        id = exchange.body.id
        if id.startswith(prefix) and (batch := await self.batches.find(exchange.key_digest, id)):
            return batch
        raise RequestError(f"There is no batch '{id[:64]}'.", status=404)

    async def newest_first(self, owner: str, prefix: str) -> list[Batch]:
        return [it for it in await self.batches.all_of(owner) if it.id.startswith(prefix)][::-1]

    async def cancel(self, exchange: Exchange[One], prefix: str) -> Batch:
        batch = await self.batches.cancel((await self.find(exchange, prefix)).id)
        self.runner.wake()
        return batch


class BatchRoutes:
    PREFIX = "batch_"
    service: Service

    def endpoints(self) -> list[Endpoint[Any]]:
        route = partial(Endpoint, is_lenient=True)
        return [
            route("/v1/batches", NewBatch, self._create),
            route("/v1/batches", BatchPage, self._list, method="GET"),
            route("/v1/batches/{id}", One, self._retrieve, method="GET"),
            route("/v1/batches/{id}/cancel", One, self._cancel),
        ]

    async def _create(self, exchange: Exchange[NewBatch]) -> None:
        body, files, expiry = exchange.body, self.service.files, exchange.body.output_expires_after
        file = await files.find(exchange.key_digest, body.input_file_id, "input_file_id")
        batch = Batch(
            id=self.PREFIX + secrets.token_hex(16),
            owner=exchange.key_digest,
            endpoint=body.endpoint,
            life=files.life(expiry.seconds if expiry else None, "output_expires_after.seconds"),
            input_file_id=file.id,
            metadata=body.metadata,
        )
        await self.service.create(batch, files.files.content(file.id))
        await exchange.send(_described(batch))

    async def _list(self, exchange: Exchange[BatchPage]) -> None:
        batches = await self.service.newest_first(exchange.key_digest, self.PREFIX)
        batches = after(batches, exchange.body.after, "after")
        await exchange.send(
            as_page([*map(_described, batches[: exchange.body.limit])], len(batches))
        )

    async def _retrieve(self, exchange: Exchange[One]) -> None:
        await exchange.send(_described(await self.service.find(exchange, self.PREFIX)))

    async def _cancel(self, exchange: Exchange[One]) -> None:
        await exchange.send(_described(await self.service.cancel(exchange, self.PREFIX)))


def _described(batch: Batch) -> Json:
    failed = batch.failed + batch.cancelled
    return {
        **batch.model_dump(include={"id", "endpoint", "input_file_id", "status", "metadata"}),
        "object": "batch",
        "completion_window": "24h",
        "model": next(iter(batch.models)) if len(batch.models) == 1 else None,
        "errors": {"object": "list", "data": batch.problems} if batch.problems else None,
        "output_file_id": batch.output_file_id if batch.has_ended and batch.completed else None,
        "error_file_id": batch.error_file_id if batch.has_ended and failed else None,
        **{f"{name}_at": batch.times.get(name) for name in ("created", *TIMES)},
        "expires_at": None,
        "request_counts": {"total": batch.total, "completed": batch.completed, "failed": failed},
        "usage": None,
    }

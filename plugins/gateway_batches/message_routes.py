"""Anthropic's `/v1/messages/batches`."""

import secrets
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from pydantic import BaseModel, Field
from pydantic_core import from_json, to_json

from gateway import Endpoint, Exchange, RequestError, RequestObject
from gateway_batches.batch_routes import Service
from gateway_batches.file_routes import One, after, as_page
from gateway_batches.store import Batch, Json

ENDPOINT, PATH = "/v1/messages", "/v1/messages/batches"
MOST_BYTES = 2**26


class Request(RequestObject):
    custom_id: str
    params: Json


class NewBatch(RequestObject):
    requests: list[Request] = Field(min_length=1)


class BatchPage(BaseModel):
    after_id: str = ""
    before_id: str = ""
    limit: int = Field(20, ge=1, le=1000)


class MessageRoutes:
    PREFIX = "msgbatch_"
    service: Service

    def endpoints(self) -> list[Endpoint[Any]]:
        route = partial(Endpoint, is_lenient=True)
        return [
            route(PATH, NewBatch, self._create, max_bytes=MOST_BYTES),
            route(PATH, BatchPage, self._list, method="GET"),
            route(PATH + "/{id}", One, self._retrieve, method="GET"),
            route(PATH + "/{id}", One, self._delete, method="DELETE"),
            route(PATH + "/{id}/cancel", One, self._cancel),
            route(PATH + "/{id}/results", One, self._results, method="GET"),
        ]

    async def _create(self, exchange: Exchange[NewBatch]) -> None:
        async def lines() -> AsyncIterator[bytes]:
            for it in exchange.body.requests:
                yield (
                    to_json({"custom_id": it.custom_id, "url": ENDPOINT, "body": it.params}) + b"\n"
                )

        id, life = self.PREFIX + secrets.token_hex(16), self.service.files.max_age_seconds
        batch = Batch(id=id, owner=exchange.key_digest, endpoint=ENDPOINT, life=life)
        await self.service.create(batch, lines())
        for problem in batch.problems:
            await self.service.batches.delete(batch)
            param = f"requests[{(problem['line'] or 1) - 1}]"
            raise RequestError(f"{param}: {problem['message']}", param=param)
        await exchange.send(_described(batch))

    async def _list(self, exchange: Exchange[BatchPage]) -> None:
        body = exchange.body
        batches = await self.service.newest_first(exchange.key_digest, self.PREFIX)
        if body.before_id:
            batches = after(batches[::-1], body.before_id, "before_id")
            shown = batches[: body.limit][::-1]
        else:
            batches = after(batches, body.after_id, "after_id")
            shown = batches[: body.limit]
        await exchange.send(as_page([*map(_described, shown)], len(batches)))

    async def _retrieve(self, exchange: Exchange[One]) -> None:
        await exchange.send(_described(await self.service.find(exchange, self.PREFIX)))

    async def _cancel(self, exchange: Exchange[One]) -> None:
        await exchange.send(_described(await self.service.cancel(exchange, self.PREFIX)))

    async def _delete(self, exchange: Exchange[One]) -> None:
        await self.service.batches.delete(batch := await self._ended(exchange))
        await exchange.send({"id": batch.id, "type": "message_batch_deleted"})

    async def _results(self, exchange: Exchange[One]) -> None:
        async def lines() -> AsyncIterator[bytes]:
            for id in (batch.output_file_id, batch.error_file_id):
                async for chunks in self.service.files.files.chunks(id):
                    yield b"".join(to_json(_result(from_json(it))) + b"\n" for it in chunks)

        batch = await self._ended(exchange)
        await exchange.send(lines(), "application/x-jsonl")

    async def _ended(self, exchange: Exchange[One]) -> Batch:
        if not (batch := await self.service.find(exchange, self.PREFIX)).has_ended:
            raise RequestError("The batch has not ended. Wait for that, or cancel it.")
        return batch


def _result(line: Json) -> Json:
    result: Json = {"type": "canceled"}
    if response := line["response"]:
        kind, key = ("errored", "error") if line["error"] else ("succeeded", "message")
        result = {"type": kind, key: response["body"]}
    return {"custom_id": line["custom_id"], "result": result}


def _described(batch: Batch) -> Json:
    def at(seconds: int | None) -> datetime | None:
        return datetime.fromtimestamp(seconds, UTC) if seconds else None

    running = "canceling" if batch.status == "cancelling" else "in_progress"
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": "ended" if batch.has_ended else running,
        "request_counts": {
            "processing": batch.total - batch.completed - batch.failed - batch.cancelled,
            "succeeded": batch.completed,
            "errored": batch.failed,
            "canceled": batch.cancelled,
            "expired": 0,
        },
        "created_at": at(batch.times["created"]),
        "cancel_initiated_at": at(batch.times.get("cancelling")),
        "ended_at": at(batch.times[batch.status] if batch.has_ended else None),
        "expires_at": at(batch.times[batch.status] + batch.life),
        "archived_at": None,
        "results_url": f"{PATH}/{batch.id}/results" if batch.has_ended else None,
    }

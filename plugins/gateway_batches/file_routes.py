"""`/v1/files`. Anthropic's has the same paths, so each object has both vendors' fields."""

import mimetypes
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field

from gateway import Endpoint, Exchange, RequestError, Upload
from gateway_batches.files import File, Files
from gateway_batches.store import Batch, Json

Item = TypeVar("Item", File, Batch)


class Expiry(BaseModel, extra="forbid"):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=1)


class NewFile(BaseModel):
    file: Upload
    purpose: Literal["assistants", "batch", "fine-tune", "vision", "user_data", "evals"] = (
        "user_data"
    )
    expires_after: Expiry | None = None
    expires_in_seconds: int | None = Field(None, ge=1, description="Anthropic's spelling.")


class One(BaseModel):
    id: str


class FilePage(BaseModel):
    after: str = ""
    page: str = Field("", description="Anthropic's name for `after`.")
    limit: int = Field(10_000, ge=1, le=10_000)
    order: Literal["asc", "desc"] = "desc"
    purpose: str = ""
    ids: list[str] = []


@dataclass
class FileRoutes:
    files: Files
    max_age_seconds: int

    def endpoints(self, max_bytes: int) -> list[Endpoint[Any]]:
        route = partial(Endpoint, is_lenient=True)
        return [
            route("/v1/files", NewFile, self._create, content="form", max_bytes=max_bytes),
            route("/v1/files", FilePage, self._list, method="GET"),
            route("/v1/files/{id}", One, self._retrieve, method="GET"),
            route("/v1/files/{id}", One, self._delete, method="DELETE"),
            route("/v1/files/{id}/content", One, self._download, method="GET"),
        ]

    def life(self, seconds: int | None, param: str) -> int:
        if seconds and seconds > self.max_age_seconds:
            message = (
                f"{param}: this server keeps a file for {self.max_age_seconds} seconds at most."
            )
            raise RequestError(message, param=param, code="limit_exceeded")
        return seconds or self.max_age_seconds

    async def find(self, owner: str, id: str, param: str | None = None) -> File:
        if not (file := await self.files.find(owner, id)):
            raise RequestError(f"There is no file '{id[:64]}'.", param=param, status=404)
        return file

    async def _create(self, exchange: Exchange[NewFile]) -> None:
        body, content = exchange.body, exchange.body.file.file
        if body.expires_after:
            life = self.life(body.expires_after.seconds, "expires_after.seconds")
        else:
            life = self.life(body.expires_in_seconds, "expires_in_seconds")
        if not (size := content.seek(0, os.SEEK_END)):
            raise RequestError("file: it is empty.", param="file")
        content.seek(0)
        file = File.new(exchange.key_digest, body.file.name[:1024], body.purpose, size)
        await exchange.send(_described(await self.files.add(file, content, life)))

    async def _list(self, exchange: Exchange[FilePage]) -> None:
        body, files = exchange.body, await self.files.all_of(exchange.key_digest)
        files = files if body.order == "asc" else files[::-1]
        files = after(files, body.after or body.page, "after")
        files = [it for it in files if body.purpose in ("", it.purpose)]
        files = [it for it in files if it.id in body.ids] if body.ids else files
        page = as_page([*map(_described, files[: body.limit])], len(files))
        await exchange.send(page | {"next_page": page["last_id"] if page["has_more"] else None})

    async def _retrieve(self, exchange: Exchange[One]) -> None:
        await exchange.send(_described(await self.find(exchange.key_digest, exchange.body.id)))

    async def _delete(self, exchange: Exchange[One]) -> None:
        file = await self.find(exchange.key_digest, exchange.body.id)
        await self.files.delete(file.id)
        await exchange.send(
            {"id": file.id, "object": "file", "deleted": True, "type": "file_deleted"}
        )

    async def _download(self, exchange: Exchange[One]) -> None:
        file = await self.find(exchange.key_digest, exchange.body.id)
        await exchange.send(self.files.content(file.id), "application/octet-stream")


def after(items: Sequence[Item], id: str, param: str) -> list[Item]:
    ids = [item.id for item in items]
    if id and id not in ids:
        raise RequestError(f"{param}: there is no '{id[:64]}'.", param=param)
    return list(items[ids.index(id) + 1 :] if id else items)


def as_page(data: list[Json], left: int) -> Json:
    ends = {
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
    }
    return {"object": "list", "data": data, **ends, "has_more": left > len(data)}


def _described(file: File) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "filename": file.name,
        "bytes": file.size,
        "created_at": file.created,
        "expires_at": file.expires,
        "purpose": file.purpose,
        "status": "processed",
        "status_details": None,
        "type": "file",
        "size_bytes": file.size,
        "mime_type": mimetypes.guess_type(file.name)[0] or "application/octet-stream",
        "downloadable": True,
    }

"""The routes that read and delete stored responses."""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal, TypeAlias

from pydantic import BaseModel, Field

from gateway import Endpoint, Exchange, RequestError
from gateway_responses.history import GONE
from gateway_responses.items import refusal
from gateway_responses.store import Store

Forget: TypeAlias = Callable[[str], Awaitable[None]]


class One(BaseModel):
    id: str


class Retrieval(One):
    include: list[str] = Field([], description="A response has what it had when it was made.")
    stream: Literal["false"] = "false"


class Page(One):
    include: list[str] = []
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def stored_routes(store: Store, forget: Forget) -> list[Endpoint[Any]]:
    path = "/v1/responses/{id}"
    route = partial(Endpoint, is_lenient=True)
    return [
        route(path, Retrieval, partial(_retrieve, store), method="GET"),
        route(path, One, partial(_delete, store, forget), method="DELETE"),
        route(f"{path}/input_items", Page, partial(_list_input, store), method="GET"),
    ]


async def _retrieve(store: Store, exchange: Exchange[Retrieval]) -> None:
    if not (response := await store.get(exchange.key_digest, exchange.body.id)):
        raise _not_found(exchange.body)
    await exchange.send(response)


async def _delete(store: Store, forget: Forget, exchange: Exchange[One]) -> None:
    if not await store.delete(exchange.key_digest, exchange.body.id):
        raise _not_found(exchange.body)
    await forget(exchange.body.id.removeprefix("resp_"))
    await exchange.send({"id": exchange.body.id, "object": "response", "deleted": True})


async def _list_input(store: Store, exchange: Exchange[Page]) -> None:
    page = exchange.body
    if (items := await store.items_of(exchange.key_digest, page.id, with_output=False)) is None:
        raise _not_found(page)
    items = items if page.order == "asc" else items[::-1]
    ids = [id for id, _ in items]
    if page.after is not None and page.after not in ids:
        raise refusal("after", "the response has no such input item")
    start = 0 if page.after is None else ids.index(page.after) + 1
    shown = ids[start : (end := start + page.limit)] or [""]
    await exchange.send(
        {
            "object": "list",
            "data": [json.loads(text) for _, text in items[start:end]],
            "first_id": shown[0],
            "last_id": shown[-1],
            "has_more": end < len(items),
        }
    )


def _not_found(asked: One) -> RequestError:
    return RequestError(f"The response '{asked.id[:100]}' {GONE}.", param="id", status=404)

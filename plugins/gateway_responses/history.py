"""Fills in what a request leaves to the store: an earlier response's items, and references."""

import asyncio
import json

from gateway_responses.items import Json, refusal
from gateway_responses.request import MOST_ITEMS, ResponseRequest
from gateway_responses.store import MOST_RECALLED_BYTES, Store

TOO_LONG = (
    f"a conversation may have {MOST_ITEMS} items, and {MOST_RECALLED_BYTES} bytes of stored ones"
)
GONE = "is not stored here. It may have expired, or have had `store: false`"


async def whole_input(
    body: ResponseRequest, store: Store, owner: str
) -> tuple[list[Json], list[Json]]:
    """The items of the conversation so far, and the request's own."""
    own = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    references = {at: _id(item, at) for at, item in enumerate(own) if _is_reference(item)}
    earlier: list[tuple[str, bytes]] | None = []
    try:
        if (previous := body.previous_response_id) is not None:
            earlier = await store.items_of(owner, previous, with_output=True)
        found = await store.find_items(owner, list(references.values())) if references else {}
    except OverflowError:
        raise refusal("input", TOO_LONG, "limit_exceeded") from None
    if earlier is None:
        problem = f"the response '{str(previous)[:100]}' {GONE}"
        raise refusal("previous_response_id", problem, "previous_response_not_found")
    if len(earlier) + len(own) > MOST_ITEMS:
        raise refusal("input", TOO_LONG, "limit_exceeded")
    for at, id in references.items():
        if id not in found:
            raise refusal(f"input[{at}].id", f"the item '{id[:100]}' {GONE}")
    recalled = (
        await asyncio.to_thread(lambda: [json.loads(it) for _, it in earlier]) if earlier else []
    )
    return recalled, [
        found[references[at]] if at in references else it for at, it in enumerate(own)
    ]


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or (
        not item.get("type") and "id" in item and "role" not in item
    )


def _id(item: Json, at: int) -> str:
    if not isinstance(id := item.get("id"), str):
        raise refusal(f"input[{at}].id", "should be a string")
    return id

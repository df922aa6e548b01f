"""Calls the server's own routes, with no socket."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from gateway.context import OWN_CONTEXT, RequestContext

if TYPE_CHECKING:
    import httpx
    from starlette.types import ASGIApp


async def post_to(
    app: "ASGIApp", path: str, body: Mapping[str, Any], context: RequestContext | None
) -> "httpx.Response":
    """A body that has an open file is sent as a form."""
    import httpx

    async def with_context(scope: Any, receive: Any, send: Any) -> None:
        await app({**scope, OWN_CONTEXT: context}, receive, send)

    files = {name: it for name, it in body.items() if hasattr(it, "read")}
    sent: dict[str, Any]
    if files:
        given = ((name, it) for name, it in body.items() if name not in files and it is not None)
        form = {name: it if isinstance(it, str) else to_json(it) for name, it in given}
        sent = {"data": form, "files": files}
    else:
        sent = {"content": to_json(dict(body)), "headers": {"content-type": "application/json"}}
    transport = httpx.ASGITransport(with_context, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport) as http:
        return await http.post(f"http://localhost{path}", **sent)

"""Calls the server's own routes, with no socket."""

from io import IOBase
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from gateway.core import Core

if TYPE_CHECKING:
    import httpx


class Routes:
    def __init__(self, gateway: Core) -> None:
        import httpx

        from gateway.api.app import create_app, with_middleware

        app = with_middleware(create_app(gateway), gateway)
        self._transport = httpx.ASGITransport(app, raise_app_exceptions=False)

    async def post(self, path: str, body: dict[str, Any]) -> "httpx.Response":
        import httpx

        files = {name: it for name, it in body.items() if isinstance(it, IOBase)}
        sent: dict[str, Any]
        if files:
            given = (
                (name, it) for name, it in body.items() if name not in files and it is not None
            )
            form = {name: it if isinstance(it, str) else to_json(it) for name, it in given}
            sent = {"data": form, "files": files}
        else:
            sent = {"content": to_json(body), "headers": {"content-type": "application/json"}}
        async with httpx.AsyncClient(transport=self._transport) as http:
            return await http.post(f"http://localhost{path}", **sent)

"""A page at `/` for trying the models. It is static, and calls the API as any client does."""

from importlib.resources import files
from pathlib import PurePath
from typing import TYPE_CHECKING

from gateway import Gateway, hookimpl

if TYPE_CHECKING:
    from fastapi import FastAPI

TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@hookimpl
def gateway_routes(app: "FastAPI", gateway: Gateway) -> None:
    from fastapi import Request, Response

    static = {
        "/" if file.name == "index.html" else f"/playground/{file.name}": file
        for file in files(__name__).joinpath("static").iterdir()
        if PurePath(file.name).suffix in TYPES
    }

    async def serve(request: Request) -> Response:
        file = static[request.scope["path"]]
        return Response(file.read_bytes(), 200, HEADERS, TYPES[PurePath(file.name).suffix])

    for path in static:
        app.add_route(path, serve, include_in_schema=False)
    gateway.public_paths.update(static)

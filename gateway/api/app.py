"""Puts the routes together."""

from importlib.metadata import version

from fastapi import FastAPI

from gateway.api import generating, models
from gateway.api.auth import RequireKey
from gateway.api.chat import ChatDialect
from gateway.api.completions import CompletionDialect
from gateway.api.errors import handle_errors
from gateway.core import Gateway


def create_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(
        title="Pluggable Gateway",
        version=version("pluggable-gateway"),
        lifespan=lambda _: gateway.serving(),
        redoc_url=None,
    )
    handle_errors(app)
    generating.add_route(app, gateway, ChatDialect())
    generating.add_route(app, gateway, CompletionDialect())
    models.add_routes(app, gateway)

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    list(gateway.plugins.gather("gateway_routes", app=app, gateway=gateway))
    if keys := gateway.settings.server.api_keys:
        app.add_middleware(RequireKey, keys=keys)
    return app

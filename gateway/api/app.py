"""Puts the routes together."""

from importlib.metadata import version

from fastapi import FastAPI

from gateway.api import models
from gateway.api.auth import RequireKey
from gateway.api.chat import ChatDialect
from gateway.api.completions import CompletionDialect
from gateway.api.endpoints import add_endpoint
from gateway.api.errors import handle_errors
from gateway.api.generating import endpoint_for
from gateway.core import Gateway
from gateway.plugins import culprit


def create_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(
        title="Pluggable Gateway",
        version=version("pluggable-gateway"),
        lifespan=lambda _: gateway.serving(),
        redoc_url=None,
    )
    handle_errors(app)
    add_endpoint(app, gateway, endpoint_for(ChatDialect()), "The server")
    add_endpoint(app, gateway, endpoint_for(CompletionDialect()), "The server")
    models.add_routes(app, gateway)

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    for plugin, endpoints in gateway.plugins.gather("gateway_endpoints"):
        for endpoint in endpoints:
            add_endpoint(app, gateway, endpoint, culprit(plugin))
    list(gateway.plugins.gather("gateway_routes", app=app, gateway=gateway))
    if keys := gateway.settings.server.api_keys:
        app.add_middleware(RequireKey, keys=keys)
    return app

"""Puts the routes together."""

from importlib.metadata import version

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from gateway.api import operations
from gateway.api.endpoints import add_endpoint
from gateway.api.errors import handle_errors
from gateway.api.middleware.access_log import AccessLog
from gateway.api.middleware.auth import RequireKey
from gateway.api.middleware.origins import RequireOwnOrigin
from gateway.api.middleware.size import LimitBodySize
from gateway.api.openai import models, reply
from gateway.core import Core
from gateway.plugins.manager import plugin_label


def create_app(gateway: Core) -> FastAPI:
    app = FastAPI(
        title="Pluggable Gateway",
        version=version("pluggable-gateway"),
        lifespan=lambda _: gateway.serving(),
        redoc_url=None,
    )
    handle_errors(app)
    for endpoint in reply.endpoints(gateway.settings.limits):
        add_endpoint(app, gateway, endpoint, "The server")
    models.add_routes(app, gateway)
    operations.add_routes(app, gateway)
    for plugin, endpoints in gateway.plugins.gather("gateway_endpoints"):
        for endpoint in endpoints:
            add_endpoint(app, gateway, endpoint, plugin_label(plugin))
    list(gateway.plugins.gather("gateway_routes", app=app, gateway=gateway))
    return app


def with_middleware(app: ASGIApp, gateway: Core) -> ASGIApp:
    """Around the whole app, so that no route or middleware of a plugin's can come before them."""
    server = gateway.settings.server
    app = LimitBodySize(app, gateway.settings.limits)
    app = RequireKey(app, gateway) if server.api_keys else RequireOwnOrigin(app, server)
    if server.cors_origins:
        shown = ["x-request-id", "x-gateway-path", "retry-after"]
        app = CORSMiddleware(app, server.cors_origins, ["*"], ["*"], expose_headers=shown)
    return AccessLog(app, gateway.plugins)

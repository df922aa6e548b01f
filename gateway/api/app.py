"""Puts the routes together."""

from collections import Counter
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.routing import APIRoute
from fastapi_offline import FastAPIOffline
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from gateway.api import operations
from gateway.api.endpoints import add_endpoint
from gateway.api.errors import handle_errors
from gateway.api.middleware.access_log import AccessLog
from gateway.api.middleware.auth import RequireKey
from gateway.api.middleware.dialects import FindDialect
from gateway.api.middleware.origins import RequireOwnOrigin
from gateway.api.middleware.size import LimitBodySize
from gateway.api.openai import models, reply
from gateway.core import Core
from gateway.errors import StartupError
from gateway.plugins.fields import ADVICE
from gateway.plugins.manager import plugin_label
from gateway.reload import Reloader


def create_app(gateway: Core, reloader: Reloader | None = None) -> FastAPI:
    app = FastAPIOffline(
        title="Pluggable Gateway",
        version=version("pluggable-gateway"),
        lifespan=lambda _: gateway.serving(),
        redoc_url=None,
        static_url="/docs/static",
    )
    app.state.error_bodies = []
    handle_errors(app)
    for endpoint in reply.endpoints(gateway):
        add_endpoint(app, gateway, endpoint, "The server")
    models.add_routes(app, gateway)
    operations.add_routes(app, gateway, reloader or Reloader(gateway, None))
    for plugin, endpoints in gateway.plugins.gather("gateway_endpoints"):
        for endpoint in endpoints:
            add_endpoint(app, gateway, endpoint, plugin_label(plugin))
    list(gateway.plugins.gather("gateway_routes", app=app, gateway=gateway))
    own = (it for it in app.routes if isinstance(it, APIRoute))
    routes = Counter((it.path, method) for it in own for method in it.methods or ())
    for path, _ in (route for route, count in routes.items() if count > 1):
        raise StartupError(f"Two plugins add the route {path}. {ADVICE}")
    return app


def with_middleware(api: FastAPI, gateway: Core) -> ASGIApp:
    """Around the whole app, so that no route or middleware of a plugin's can come before them."""
    server = gateway.settings.server
    app: ASGIApp = LimitBodySize(api, gateway)
    app = RequireKey(app, gateway, without_keys=RequireOwnOrigin(app, server))
    app = FindDialect(app, api)
    if server.cors_origins:
        shown = ["x-request-id", "x-gateway-path", "x-gateway-omitted", "retry-after"]
        app = CORSMiddleware(app, server.cors_origins, ["*"], ["*"], expose_headers=shown)
    gateway.app = AccessLog(app, gateway.plugins)
    return gateway.app


def add_own_routes(gateway: Core) -> None:
    """For `Gateway.post`, where no server runs."""
    with_middleware(create_app(gateway), gateway)

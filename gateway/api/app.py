"""Puts the routes together."""

import logging
from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from gateway.api import operations
from gateway.api.endpoints import add_endpoint, is_taken
from gateway.api.errors import handle_errors
from gateway.api.middleware.access_log import AccessLog
from gateway.api.middleware.auth import RequireKey
from gateway.api.middleware.dialects import FindDialect
from gateway.api.middleware.origins import RequireOwnOrigin
from gateway.api.middleware.size import LimitBodySize
from gateway.api.openai import models, reply
from gateway.core import Core
from gateway.plugins.manager import plugin_label

logger = logging.getLogger("gateway")

# The built-ins' routes of the first release. A user's plugin may predate any other, and keeps it.
FIRST_ROUTES = {
    *("/v1/responses", "/v1/embeddings", "/tokenize", "/detokenize"),
    *("/generate", "/chat", "/abort_request"),
}


def create_app(gateway: Core) -> FastAPI:
    app = FastAPIOffline(
        title="Pluggable Gateway",
        version=version("pluggable-gateway"),
        lifespan=lambda _: gateway.serving(),
        redoc_url=None,
        static_url="/docs/static",
    )
    app.state.error_bodies = []
    handle_errors(app)
    for endpoint in reply.endpoints(gateway.settings.limits):
        add_endpoint(app, gateway, endpoint, "The server")
    models.add_routes(app, gateway)
    operations.add_routes(app, gateway)
    yielding = []
    for plugin, endpoints in gateway.plugins.gather("gateway_endpoints"):
        for endpoint in endpoints:
            if gateway.plugins.found[plugin].is_built_in and endpoint.path not in FIRST_ROUTES:
                yielding.append((plugin, endpoint))
            else:
                add_endpoint(app, gateway, endpoint, plugin_label(plugin))
    list(gateway.plugins.gather("gateway_routes", app=app, gateway=gateway))
    for plugin, endpoint in yielding:
        if is_taken(app, endpoint):
            logger.warning("Another plugin has %s, so '%s' leaves it.", endpoint.path, plugin)
        else:
            add_endpoint(app, gateway, endpoint, plugin_label(plugin))
    return app


def with_middleware(api: FastAPI, gateway: Core) -> ASGIApp:
    """Around the whole app, so that no route or middleware of a plugin's can come before them."""
    server = gateway.settings.server
    app: ASGIApp = LimitBodySize(api, gateway.settings.limits)
    app = RequireKey(app, gateway) if server.api_keys else RequireOwnOrigin(app, server)
    app = FindDialect(app, api)
    if server.cors_origins:
        shown = ["x-request-id", "x-gateway-path", "x-gateway-omitted", "retry-after"]
        app = CORSMiddleware(app, server.cors_origins, ["*"], ["*"], expose_headers=shown)
    return AccessLog(app, gateway.plugins)

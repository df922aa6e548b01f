"""Gives each request an id, and a line in the log when it ends."""

import json
import logging
import re
import time
from contextlib import suppress
from urllib.parse import quote
from uuid import uuid4

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.context import OWN_CONTEXT, RequestContext, within
from gateway.errors import GatewayError
from gateway.plugins.manager import Plugins, ask_one

logger = logging.getLogger("gateway.requests")

OMITTED_BYTES = 1024
HEADER = b"x-request-id"
PLAIN = re.compile(r"[\w./:-]{1,128}", re.ASCII)
PROBES = ("/health", "/ready", "/metrics")


class AccessLog:
    def __init__(self, app: ASGIApp, plugins: Plugins) -> None:
        self._app = app
        self._observers = plugins.implementations("gateway_responded")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        given = dict(scope["headers"]).get(HEADER, b"").decode("latin-1")
        id = given if PLAIN.fullmatch(given) else uuid4().hex
        context: RequestContext = scope.get(OWN_CONTEXT) or RequestContext(id)
        status, began = 0, time.monotonic()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message.get("headers", ()),
                    (HEADER, context.request_id.encode()),
                ]
                if omitted := quote(",".join(context.omitted), safe=",")[:OMITTED_BYTES]:
                    context.log_fields["omitted"] = omitted
                    message["headers"].append((b"x-gateway-omitted", omitted.encode()))
            await send(message)

        with within(context):
            try:
                await self._app(scope, receive, send_with_id)
            finally:
                seconds = time.monotonic() - began
                _log(scope, context, status, seconds)
                route = getattr(scope.get("route"), "path", None)
                for observer in self._observers:
                    with suppress(GatewayError):
                        await ask_one(observer, route=route, status=status, seconds=seconds)


def _log(scope: Scope, context: RequestContext, status: int, seconds: float) -> None:
    level = logging.DEBUG if scope["path"] in PROBES and status == 200 else logging.INFO
    if not logger.isEnabledFor(level):
        return
    fields = {
        "request_id": context.request_id,
        "method": scope.get("method", "WEBSOCKET"),
        "route": scope["path"][:200],
        "status": status,
        "seconds": round(seconds, 3),
        **({"key": context.key.name} if context.key else {}),
        **context.log_fields,
    }
    # Quoting keeps a client's text from forging a field, or a line.
    spelt = (
        f"{name}={it if PLAIN.fullmatch(str(it)) else json.dumps(it)}"
        for name, it in fields.items()
    )
    logger.log(level, "%s", " ".join(spelt), extra={"log_fields": fields})

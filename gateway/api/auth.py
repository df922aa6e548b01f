"""Asks for one of `server.api_keys` on every route but /health."""

from collections.abc import Sequence
from hmac import compare_digest

from pydantic import SecretStr
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.errors import error_response
from gateway.errors import RequestError

KEY_INDEX = "gateway.key_index"


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[SecretStr]) -> None:
        self._app = app
        self._keys = [key.get_secret_value().encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and scope["path"] != "/health" and not self._admits(scope):
            message = "A valid API key is needed, as 'Authorization: Bearer KEY'."
            app = error_response(RequestError(message, code="invalid_api_key", status=401))
        await app(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        for index, key in enumerate(self._keys):
            if scheme.lower() == b"bearer" and compare_digest(given, key):
                scope[KEY_INDEX] = index
                return True
        return False

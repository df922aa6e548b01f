"""Gives every error the shape of its route's dialect, which by default is OpenAI's."""

import math
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from gateway.context import current_request
from gateway.errors import GatewayError, RequestError, spell_path


def error_body(error: GatewayError) -> dict[str, Any]:
    # The message is not logged, since it may quote a prompt.
    context = current_request()
    context.log_fields["error"] = error.code or error.status
    if context.error_body:
        return context.error_body(error)
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    if error.status == 429:
        kind = "insufficient_quota" if error.code == "insufficient_quota" else "rate_limit_error"
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def error_response(error: GatewayError) -> JSONResponse:
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else {}
    if error.retry_after is not None or error.status == 429:
        headers["Retry-After"] = str(math.ceil(error.retry_after or 1))
    if error.code == "insufficient_quota":
        headers["X-Should-Retry"] = "false"  # The vendors' SDKs obey it.
    return JSONResponse(error_body(error), error.status, headers)


async def refuse(error: GatewayError, scope: Scope, receive: Receive, send: Send) -> None:
    """For middleware, where no handler would catch it."""
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": 1008})
    else:
        await error_response(error)(scope, receive, send)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(GatewayError)
    async def own(request: Request, error: GatewayError) -> JSONResponse:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> JSONResponse:
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        code = "limit_exceeded" if error.status_code == 413 else None
        response = error_response(GatewayError(message, code=code, status=error.status_code))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def plugin_route(request: Request, error: RequestValidationError) -> JSONResponse:
        detail = error.errors()[0]
        param = spell_path(tuple(detail["loc"][1:])) or None
        return error_response(RequestError(f"{param or 'body'}: {detail['msg']}.", param=param))

    @app.exception_handler(ClientDisconnect)
    async def half_sent(request: Request, error: ClientDisconnect) -> JSONResponse:
        return error_response(RequestError("The body ended early."))

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> JSONResponse:
        return error_response(GatewayError("The server failed. See its log."))

"""Runs a response for as long as the client listens."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.api.errors import error_body
from gateway.api.writer import Writer
from gateway.context import current_request
from gateway.errors import shutting_down
from gateway.plugins.attribution import to_gateway_error

LAST_FRAME_SECONDS = 5


class WhileConnected(Response):
    """Runs `respond`, and cancels it if the client disconnects.

    What it raises before its first byte becomes an error reply, and afterwards a last frame.
    """

    def __init__(self, respond: Callable[[Writer], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer, context = Writer(send), current_request()
        if context.ended_by:
            raise context.ended_by
        responding = asyncio.create_task(self._respond(writer))
        context.cancel = responding.cancel
        listening = asyncio.create_task(_cancel_on_disconnect(receive, responding))
        try:
            await responding
        except (Exception, asyncio.CancelledError) as raised:
            if not listening.done():
                if isinstance(raised, asyncio.CancelledError):
                    error = context.ended_by or shutting_down()
                else:
                    error = to_gateway_error(raised, "The server")
                if not writer.started:
                    raise error from None
                try:
                    await asyncio.wait_for(writer.frame(error_body(error)), LAST_FRAME_SECONDS)
                except TimeoutError:  # It has stopped reading, and must not keep its place.
                    return
            elif writer.started:
                context.log_fields["error"] = "disconnected"
            else:
                # Nobody will read it, but middleware insists on a response. 499 is nginx's code.
                await writer.start(499, [])
        finally:
            listening.cancel()
            context.cancel = None
        await writer.end()


async def _cancel_on_disconnect(receive: Receive, task: asyncio.Task[None]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    task.cancel()

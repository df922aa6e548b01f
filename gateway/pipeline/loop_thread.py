"""A gateway on an event loop of its own, for callers that block."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

from gateway.context import current_request
from gateway.core import Core
from gateway.errors import GatewayError, RequestError
from gateway.events import Delta, Progress
from gateway.generation import Generation
from gateway.models.model import HostedModel
from gateway.plugins.attribution import to_gateway_error
from gateway.utils.concurrency import run_all

T = TypeVar("T")
Update: TypeAlias = Delta | Progress | GatewayError | None
MOST_AT_ONCE = 128


def most_at_once(gateway: Core) -> int:
    """How many of a batch's requests to have open: enough to fill an engine, and not its queue."""
    return min(MOST_AT_ONCE, *(model.settings.max_requests for model in gateway.models))


@contextmanager
def naming_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        error.args = (f"Item {index} of the list: {error}",)
        raise


class LoopThread:
    def __init__(self, gateway: Core, only: HostedModel | None = None) -> None:
        self._gateway = gateway
        self._running: set[asyncio.Task[None]] = set()
        self._serving = AsyncExitStack()
        self._lock = threading.Lock()
        self._closed = False
        self._process = os.getpid()
        with ExitStack() as stack:
            self._loop = asyncio.new_event_loop()
            stack.callback(self._loop.close)
            # A daemon, since Python waits for other threads before it runs the exit handlers.
            thread = threading.Thread(
                target=self._loop.run_forever, name="gateway-loop", daemon=True
            )
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            stack.callback(lambda: self._wait(self._stop_serving()))
            self._wait(self._serving.enter_async_context(gateway.serving()))
            self._wait(gateway.start(only))
            self._resources = stack.pop_all()

    def deltas(
        self, generation: Generation, on_progress: Callable[[Progress], None] = lambda _: None
    ) -> Generator[Delta, None, None]:
        """Closing the iterator, or an exception such as Ctrl-C within it, cancels the work."""
        queue: SimpleQueue[Update] = SimpleQueue()
        work = self._submit(partial(self._pump, generation, queue))
        try:
            while isinstance(item := queue.get(), Delta | Progress):
                if isinstance(item, Progress):
                    on_progress(item)
                else:
                    yield item
        except BaseException:
            with suppress(RuntimeError):  # The loop has closed.
                work.cancel()
            raise
        if item:
            try:
                raise item
            finally:
                del item  # Or its traceback would keep the pipeline loaded.

    def all_deltas(self, generations: Sequence[Generation]) -> list[list[Delta]]:
        """They run together. The first error ends them all."""
        results, pending = [list[Delta]() for _ in generations], enumerate(generations)

        async def work() -> None:
            for at, generation in pending:
                with naming_prompt(at):
                    async with self._gateway.generate(generation) as reply:
                        results[at] += [it async for it in reply.events if isinstance(it, Delta)]

        async def work_together() -> None:
            await run_all(work() for _ in range(most_at_once(self._gateway)))

        self._run(work_together)
        return results

    def prepare(self, generation: Generation) -> Generation:
        async def prepared() -> Generation:
            async with self._gateway.prepare(generation) as (result, _):
                return result

        return self._run(prepared)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        """The JSON or the text that one of the server's routes answers with."""

        async def answer() -> Any:
            if not self._gateway.app:
                from gateway.api.app import add_own_routes

                add_own_routes(self._gateway)
            with self._gateway.acting_as_operator():
                reply = await self._gateway.post(path, body)
            if reply.is_success:
                is_json = reply.headers["content-type"] == "application/json"
                return reply.json() if is_json else reply.text
            error, kind = (
                reply.json()["error"],
                RequestError if reply.is_client_error else GatewayError,
            )
            raise kind(
                error["message"], param=error["param"], code=error["code"], status=reply.status_code
            )

        return self._run(answer)

    def close(self) -> None:
        if os.getpid() == self._process:  # A forked child has none of the threads.
            with self._lock:
                self._closed = True
            self._resources.close()

    def abandon(self) -> None:
        """For the garbage collector, which may run on a thread that closing waits for."""
        if threading.current_thread() is threading.main_thread():
            self.close()
        else:
            threading.Thread(target=self.close).start()

    def _run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """An exception such as Ctrl-C while it waits, or closing the host, cancels the work."""

        async def tracked() -> T:
            self._track()
            return await work()

        running = self._submit(tracked)
        try:
            return running.result()
        except CancelledError:
            raise _closed() from None
        finally:
            with suppress(RuntimeError):  # The loop has closed.
                running.cancel()

    def _submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        if os.getpid() != self._process:
            raise GatewayError("A pipeline does not survive a fork. Make one in each process.")
        with self._lock:
            if self._closed:
                raise _closed()
            with self._gateway.acting_as_operator():  # The task inherits this.
                return asyncio.run_coroutine_threadsafe(work(), self._loop)

    def _track(self) -> None:
        """So that closing cancels the current task."""
        if task := asyncio.current_task():
            self._running.add(task)
            task.add_done_callback(self._running.discard)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _pump(self, generation: Generation, queue: SimpleQueue[Update]) -> None:
        async def pass_on(progress: Progress) -> None:
            queue.put(progress)

        self._track()
        current_request().on_progress = pass_on
        ending: GatewayError | None = _closed()
        try:
            async with self._gateway.generate(generation) as reply:
                async for event in reply.events:
                    if isinstance(event, Delta):
                        queue.put(event)
            ending = None
        except Exception as error:
            ending = to_gateway_error(error, "The pipeline")
        finally:
            queue.put(ending)

    async def _stop_serving(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        await self._serving.aclose()


def _closed() -> GatewayError:
    return GatewayError("The pipeline is closed.", code="shutting_down", status=503)

"""Carries the calls to a replica over one socket, many at a time."""

import asyncio
import pickle
import socket
import struct
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, closing, suppress
from enum import IntEnum, auto
from itertools import count
from typing import Any, Self

from gateway.errors import GatewayError
from gateway.plugins.attribution import attribute_errors
from gateway.utils.flow import FlowQueue
from gateway.workers.protocol import Failure, Job
from gateway.workers.replica import Replica

HEADER = struct.Struct("!QBQ")  # The call's number, the verb, and the size of the pickle.
BROKEN = (OSError, asyncio.IncompleteReadError)
LOOP_SECONDS = 5
PICKLING = "Pickling for an isolated model"


class Verb(IntEnum):
    CALL = auto()
    RUN = auto()
    PAUSE = auto()
    RESUME = auto()
    CANCEL = auto()
    # The replica's answers. Each is a list.
    MORE = auto()
    LAST = auto()


def _frame(number: int, verb: Verb, content: object = None) -> bytes:
    with attribute_errors(PICKLING):
        data = pickle.dumps(content, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(number, verb, len(data)) + data


async def _read_frame(reader: asyncio.StreamReader) -> tuple[int, Verb, bytes]:
    number, verb, size = HEADER.unpack(await reader.readexactly(HEADER.size))
    return number, verb, await reader.readexactly(size)


def _answers_in(data: bytes) -> list[Any]:
    try:
        return list(pickle.loads(data))
    except Exception as error:
        return [Failure.of(error)]


class Channel:
    """The front's end, on its event loop. Once it is broken, every call raises `broken()`."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        broken: Callable[[], GatewayError],
    ) -> None:
        self._writer = writer
        self._broken = broken
        self._numbers = count()
        self._open: dict[int, FlowQueue[Any]] = {}
        self._turn = asyncio.Lock()
        self.reading = asyncio.create_task(self._read(reader))

    @classmethod
    async def open(cls, end: socket.socket, broken: Callable[[], GatewayError]) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end.dup()), broken)

    async def call(self, method: str, *arguments: object) -> Any:
        [answer] = [each async for each in self.ask(Verb.CALL, (method, *arguments))]
        return answer

    async def ask(self, verb: Verb, content: object) -> AsyncGenerator[Any, None]:
        number = next(self._numbers)
        queue = FlowQueue[Any](lambda full: self._tell(number, Verb.PAUSE if full else Verb.RESUME))
        try:
            # One at a time, so that a large batch is not all pickled before the first part is sent.
            async with self._turn:
                if self._writer.is_closing():
                    raise self._broken()
                self._writer.write(_frame(number, verb, content))
                self._open[number] = queue
                with suppress(*BROKEN):
                    await self._writer.drain()
            while answers := await queue.take():
                for answer in answers:
                    yield answer
        finally:
            self._tell(number, Verb.CANCEL)
            self._open.pop(number, None)

    def close(self) -> None:
        self.reading.cancel()
        self._break()

    def _tell(self, number: int, verb: Verb) -> None:
        if number in self._open and not self._writer.is_closing():
            self._writer.write(_frame(number, verb))

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with suppress(*BROKEN):
            while True:
                number, verb, data = await _read_frame(reader)
                if queue := self._open.get(number):
                    queue.put(_answers_in(data))
                    if verb == Verb.LAST:
                        self._open.pop(number).close()
        self._break()

    def _break(self) -> None:
        self._writer.transport.abort()
        while self._open:
            _, queue = self._open.popitem()
            queue.put([Failure.of(self._broken())])
            queue.close()


class BlockingChannel:
    """The front's end of a second socket, for callers that cannot await."""

    def __init__(self, end: socket.socket, broken: Callable[[], GatewayError]) -> None:
        self._socket = end
        self._broken = broken
        self._turn = threading.Lock()
        self._overdue: threading.Thread | None = None

    def call(self, method: str, *arguments: object) -> Any:
        frame = _frame(0, Verb.CALL, (method, *arguments))
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return self._exchange(frame)
        # A hook may tokenise on the event loop, which must stay free to replace a hung process.
        answers: list[Any] = []
        if not (self._overdue and self._overdue.is_alive()):
            asking = threading.Thread(target=lambda: answers.append(self._exchange(frame)))
            asking.daemon, self._overdue = True, asking
            asking.start()
            asking.join(LOOP_SECONDS)
        return answers[0] if answers else Failure.of(self._broken())

    def _exchange(self, frame: bytes) -> Any:
        with self._turn, suppress(OSError, struct.error), self._socket.makefile("rb") as answers:
            self._socket.sendall(frame)
            _, _, size = HEADER.unpack(answers.read(HEADER.size))
            if len(data := answers.read(size)) == size:
                return _answers_in(data)[0]
        return Failure.of(self._broken())


async def serve(end: socket.socket, replica: Replica) -> None:
    """The replica's end. It returns when the front closes its own."""
    reader, writer = await asyncio.open_unix_connection(sock=end)
    calls: dict[int, tuple[asyncio.Task[None], asyncio.Event]] = {}

    async def send(number: int, verb: Verb, answers: list[Any]) -> None:
        writer.write(_frame(number, verb, answers))
        with suppress(*BROKEN):
            await writer.drain()

    async def answer(number: int, verb: Verb, data: bytes, may_send: asyncio.Event) -> None:
        try:
            content = pickle.loads(data)
            del data  # It may be large, and this may wait for long.
            if verb == Verb.CALL:
                return await send(number, Verb.LAST, [await replica.call(*content)])
            assert isinstance(content, Job)
            async with aclosing(replica.run(content)) as batches:
                async for updates in batches:
                    await send(number, Verb.MORE, updates)
                    await may_send.wait()
            await send(number, Verb.LAST, [])
        except Exception as error:
            await send(number, Verb.LAST, [Failure.of(error)])
        finally:
            calls.pop(number, None)

    with closing(writer), suppress(*BROKEN):
        while True:
            number, verb, data = await _read_frame(reader)
            if verb in (Verb.CALL, Verb.RUN):
                (may_send := asyncio.Event()).set()
                calls[number] = asyncio.create_task(answer(number, verb, data, may_send)), may_send
            elif number in calls:
                task, may_send = calls[number]
                if verb == Verb.CANCEL:
                    del calls[number]
                    task.cancel()
                else:
                    (may_send.set if verb == Verb.RESUME else may_send.clear)()

"""Tries each new grammar in a process of its own, before the server's process compiles it.

A thread cannot be stopped at a deadline, and a long chain of rules overflows llguidance's stack.
"""

import json
import selectors
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

MOST_AT_ONCE = 4
POLL_SECONDS = 0.05
# By its path, so that it imports llguidance alone and starts in a moment.
COMMAND = [sys.executable, "-P", str(Path(__file__).with_name("trial.py"))]


class Trials:
    def __init__(self, seconds: float) -> None:
        self.threads = ThreadPoolExecutor(MOST_AT_ONCE, "gateway-grammar")
        """Call `run` on these, so that slow grammars take no threads from other work."""
        self._seconds = seconds
        self._idle: deque[Process] = deque()

    def warm_up(self) -> None:
        if not self._idle:
            self._idle.append(Process())

    def run(self, kind: str, text: str, abandoned: threading.Event) -> str:
        """The grammar in llguidance's form. Raises `ValueError` if it is not safe to compile."""
        process = self._take()
        deadline = time.monotonic() + self._seconds
        answer = process.ask(
            [kind, text], lambda: abandoned.is_set() or time.monotonic() >= deadline
        )
        if answer:
            self._idle.append(process)
            if "error" in answer:
                raise ValueError(answer["error"])
            return answer["grammar"]
        process.close()
        if abandoned.is_set():
            raise CancelledError
        if time.monotonic() >= deadline:
            raise ValueError(f"it takes over {self._seconds:g} seconds to compile")
        raise ValueError("it is too large, or too deeply nested, to compile")

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> "Process":
        with suppress(IndexError):
            while not (process := self._idle.pop()).alive:
                process.close()
            return process
        return Process()


class Process:
    def __init__(self) -> None:
        pipe, discard = subprocess.PIPE, subprocess.DEVNULL
        self._popen = subprocess.Popen(COMMAND, stdin=pipe, stdout=pipe, stderr=discard)

    @property
    def alive(self) -> bool:
        return self._popen.poll() is None

    def ask(self, question: object, gives_up: Callable[[], bool]) -> dict[str, str] | None:
        """None if the process ends, or the caller `gives_up` before it answers."""
        assert self._popen.stdin
        assert self._popen.stdout
        with suppress(OSError, ValueError), selectors.DefaultSelector() as answers:
            answers.register(self._popen.stdout, selectors.EVENT_READ)
            self._popen.stdin.write(json.dumps(question).encode() + b"\n")
            self._popen.stdin.flush()
            while not gives_up():
                if answers.select(POLL_SECONDS):
                    return dict(json.loads(self._popen.stdout.readline()))
        return None

    def close(self) -> None:
        with suppress(OSError), self._popen:
            self._popen.kill()

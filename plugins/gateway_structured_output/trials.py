"""Tries each new grammar in a process of its own, before the server's process compiles it.

A thread cannot be stopped at a deadline, and a long chain of rules overflows llguidance's stack.
"""

import json
import subprocess
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

MOST_AT_ONCE = 4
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

    def run(self, kind: str, text: str) -> str:
        """The grammar in llguidance's form. Raises `ValueError` if it is not safe to compile."""
        process = self._take()
        started = time.monotonic()
        if answer := process.ask([kind, text], self._seconds):
            self._idle.append(process)
            if "error" in answer:
                raise ValueError(answer["error"])
            return answer["grammar"]
        process.close()
        if time.monotonic() - started >= self._seconds:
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

    def ask(self, question: object, seconds: float) -> dict[str, str] | None:
        """None if the process ends, or is killed for being late."""
        assert self._popen.stdin
        assert self._popen.stdout
        deadline = threading.Timer(seconds, self._popen.kill)
        deadline.start()
        try:
            self._popen.stdin.write(json.dumps(question).encode() + b"\n")
            self._popen.stdin.flush()
            return dict(json.loads(self._popen.stdout.readline()))
        except (OSError, ValueError):
            return None
        finally:
            deadline.cancel()

    def close(self) -> None:
        with suppress(OSError), self._popen:
            self._popen.kill()

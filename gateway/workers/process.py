"""Starts and stops an isolated model's process. Nothing that it starts outlives it, or us."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

# Its input ends when this process does, however that happens. It then kills its process group.
# The child cannot do that for itself, since it may be stuck in native code with the GIL.
GUARD = ["/bin/sh", "-c", "read line; kill -KILL 0"]
CHILD = [sys.executable, "-P", "-m", "gateway.workers.child"]
STACK_SECONDS = 0.5
DYING_SECONDS = 5


class ChildProcess:
    """It is in a process group of its own, so Ctrl-C leaves it running while the server drains."""

    def __init__(self, log_format: str) -> None:
        level = logging.getLogger("gateway").getEffectiveLevel()
        with ExitStack() as if_failed, ExitStack() as theirs:
            pairs = socket.socketpair(), socket.socketpair()
            self.sockets = [if_failed.enter_context(ours) for ours, _ in pairs]
            descriptors = [theirs.enter_context(end).fileno() for _, end in pairs]
            guard = subprocess.Popen(GUARD, stdin=subprocess.PIPE, process_group=0)
            self._guard = if_failed.enter_context(guard)
            self._child = subprocess.Popen(
                [*CHILD, log_format, str(level), *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=guard.pid,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
            if_failed.pop_all()
        self.pid = self._child.pid
        self._reaper = threading.Thread(target=self._reap, name="gateway-reaper", daemon=True)
        self._reaper.start()

    def log_stacks(self) -> None:
        self._child.send_signal(signal.SIGUSR1)
        time.sleep(STACK_SECONDS)

    def stop(self, seconds: float) -> str:
        """Gives it this long to end by itself. Returns how it ended."""
        for end in self.sockets:
            with suppress(OSError), end:
                end.shutdown(socket.SHUT_RDWR)
        self._reaper.join(seconds)
        self._child.kill()
        self._reaper.join(DYING_SECONDS)
        if (status := self._child.returncode) is None:
            return "cannot be killed"
        if status >= 0:
            return f"exited with status {status}"
        with suppress(ValueError):
            return f"was killed by {signal.Signals(-status).name}"
        return f"was killed by signal {-status}"

    def _reap(self) -> None:
        self._child.wait()
        with self._guard, suppress(OSError):
            os.killpg(self._guard.pid, signal.SIGKILL)

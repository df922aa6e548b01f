"""The program of an isolated model's process: `python -m gateway.workers.child`."""

import asyncio
import faulthandler
import logging
import signal
import socket
import sys

from gateway.utils.concurrency import leave_threads_for_short_texts
from gateway.utils.logs import log_as_json, log_as_text
from gateway.workers.pipe import serve
from gateway.workers.replica import Replica


async def _serve(descriptors: list[int]) -> None:
    leave_threads_for_short_texts()
    replica, ends = Replica(), [socket.socket(fileno=each) for each in descriptors]
    for end in ends:
        end.set_inheritable(False)
    await asyncio.gather(*(serve(end, replica) for end in ends))
    await replica.close()


def main(log_format: str, log_level: str, *descriptors: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    log_as_text()
    logging.getLogger("gateway").setLevel(int(log_level))
    if log_format == "json":
        log_as_json()
    asyncio.run(_serve(list(map(int, descriptors))))


# An engine's worker processes may import this module again.
if __name__ == "__main__":
    main(*sys.argv[1:])

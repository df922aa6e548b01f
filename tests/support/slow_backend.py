"""A plugin's file, for a gateway in another process: a scripted model at 10 ms a step."""

import os
from collections import deque
from pathlib import Path

from pydantic import BaseModel

from gateway import Backend, hookimpl
from gateway.testing import ScriptedRunner


class Options(BaseModel):
    delay: float = 0.01
    capacity: dict = {}
    folder: Path | None = None
    """Each process notes its steps there, in a file named for its id."""


def load(settings, options):
    runner = ScriptedRunner(delay=options.delay, sequences=32, batch_logits=32, **options.capacity)
    forward, runner.batches = runner.forward, deque(maxlen=1)

    def noting(feeds):
        with (options.folder / str(os.getpid())).open("a") as file:
            file.write(".")
        return forward(feeds)

    if options.folder:
        runner.forward = noting
    return runner


@hookimpl
def gateway_backend():
    return Backend("slow", Options, load)

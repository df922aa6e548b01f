"""A plugin's file: the field `fault` makes a request fail, crash, hang, or write a great deal."""

import ctypes
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from gateway import Delta, LogitsProcessor, hookimpl

PADDING = "." * 2**14


class Fields(BaseModel):
    fault: (
        Literal["raise", "crash", "spin", "sleep", "gil", "loop", "pad", "pid", "n", "measure"]
        | None
    ) = None
    until: str = ""
    """A named pipe. Writing to it ends the sleep."""


class Stuck(LogitsProcessor):
    def __init__(self, fields):
        self.fields = fields

    def apply(self, logits, branch):
        if len(branch.output) < 2:
            return
        match self.fields.fault:
            case "raise":
                raise ValueError
            case "crash":
                ctypes.string_at(0)
            case "spin":
                while True:
                    pass
            case "sleep":  # One call, which nothing can interrupt.
                Path(self.fields.until).read_text() if self.fields.until else time.sleep(3600)
            case "gil":
                ctypes.PyDLL(None).sleep(3600)


@hookimpl
def gateway_request_fields():
    return Fields


@hookimpl
def gateway_choose_model(generation, models):
    if generation.fields.get("fault") == "measure":
        models[0].encode(generation.prompt)


@hookimpl
def gateway_prepare(generation):
    if generation.fields.get("fault") == "n":
        return replace(generation, sampling=generation.sampling.model_copy(update={"n": 3}))


@hookimpl
def gateway_logits_processor(generation):
    fields = Fields.model_validate(generation.fields)
    if fields.fault == "loop":
        time.sleep(3600)
    return Stuck(fields) if fields.fault in ("raise", "crash", "spin", "sleep", "gil") else None


@hookimpl
def gateway_transform(generation):
    extra = {"pad": {"padding": PADDING}, "pid": {"pid": os.getpid()}}
    extra = extra.get(generation.fields.get("fault"))

    async def add(events):
        async for event in events:
            yield event.adding(extra) if isinstance(event, Delta) else event

    return add if extra else None

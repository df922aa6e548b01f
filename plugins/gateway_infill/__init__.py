"""Fill-in-the-middle: `suffix` in completions, and llama-server's `/infill`."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field

from gateway import Delta, Endpoint, Event, Generation, Model, RequestError, Transform, hookimpl
from gateway_infill.prompt import Infill, Markers, build_prompt
from gateway_infill.route import InfillRequest, respond

USUAL_REPLY_TOKENS = 256


class Truncated:
    """Attached to a generation whose files did not all fit."""


class Fields(BaseModel, strict=True):
    suffix: str = Field("", description="The text after the reply, for a model trained on that.")


@hookimpl
def gateway_request_fields(dialect: str) -> type[BaseModel] | None:
    return Fields if dialect == "completions" else None


@hookimpl
def gateway_endpoints() -> list[Endpoint[Any]]:
    return [Endpoint("/infill", InfillRequest, respond, is_batchable=True)]


# First, so that the other plugins see the prompt that the model will.
@hookimpl(tryfirst=True)
async def gateway_prepare(generation: Generation, model: Model) -> Generation | None:
    fields, sampling = generation.fields, generation.sampling
    if not (infill := generation.attached(Infill)):
        if not fields.get("suffix"):
            return None
        if not isinstance(generation.prompt, str):
            raise RequestError("suffix: it needs a prompt of text.", param="suffix")
        infill = Infill(generation.prompt, fields["suffix"])
    tokenizer, context = model.require_tokenizer("suffix"), model.context_length or 2**20
    if not (markers := Markers.of(tokenizer)):
        problem = f"the model '{model.name}' has no tokens for filling in the middle"
        raise RequestError(f"suffix: {problem}.", param="suffix", code="unsupported_parameter")
    reply = min(sampling.max_tokens or USUAL_REPLY_TOKENS, context // 2)
    ids, is_cut = await asyncio.to_thread(build_prompt, infill, markers, tokenizer, context, reply)
    if not sampling.ignore_eos:
        ends = [*sampling.stop_token_ids, *markers.ends]
        sampling = sampling.model_copy(update={"stop_token_ids": ends})
    generation = replace(generation, prompt=ids, sampling=sampling, prompt_made_by="suffix")
    return generation.attach(Truncated()) if is_cut else generation


@hookimpl
def gateway_transform(generation: Generation) -> Transform | None:
    return _report_the_cut if generation.attached(Truncated) else None


async def _report_the_cut(events: AsyncIterator[Event]) -> AsyncGenerator[Event, None]:
    async for event in events:
        yield event.adding({"truncated": True}) if isinstance(event, Delta) else event

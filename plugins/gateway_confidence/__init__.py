"""`confidence: true`: how likely each value of a structured reply or a tool call was."""

import asyncio
import copy
import re
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from gateway import (
    Branch,
    Delta,
    Event,
    Generation,
    LogitsProcessor,
    Model,
    RequestError,
    Token,
    Tokenizer,
    Transform,
    hookimpl,
)
from gateway_confidence.chances import Step, Steps, spelt_like
from gateway_confidence.values import Leaf, leaves_of, options_at

FIELD = "confidence"
MOST_ALTERNATIVES, LEAST_GAP = 512, -16


class Fields(BaseModel, strict=True):
    confidence: bool = Field(False, description="Report each JSON value's probability.")


class Recorder(LogitsProcessor):
    """Notes on each token what else the format allowed there."""

    runs_at = "after_masks"
    request_field = FIELD

    def __init__(self) -> None:
        self._gaps = np.empty(0, np.float32)

    def apply(self, logits: NDArray[np.float32], branch: Branch) -> None:
        self._gaps = logits - logits.max()

    def annotate(self, token: int) -> dict[str, Any] | None:
        if not len(gaps := self._gaps):
            return None
        tokens = np.flatnonzero(gaps > LEAST_GAP)
        total = np.exp(gaps[tokens]).sum()
        if len(tokens) > MOST_ALTERNATIVES:
            tokens = tokens[gaps[tokens].argpartition(-MOST_ALTERNATIVES)[-MOST_ALTERNATIVES:]]
        tokens = np.union1d(tokens, [token]).astype(np.int32)
        return {FIELD: (tokens, np.exp(gaps[tokens]) / total)}

    def fork(self) -> Self:
        return copy.copy(self)


@hookimpl
def gateway_request_fields() -> type[BaseModel]:
    return Fields


@hookimpl
def gateway_logits_processor(generation: Generation, model: Model) -> Recorder | None:
    if not generation.fields.get(FIELD):
        return None
    outline = generation.outline
    is_json = outline.answer and outline.answer.kind in ("json", "json_object")
    # A remote server has claimed the format, and the recorder then makes it refuse the request.
    if not (is_json or outline.alternatives or generation.native):
        if model.settings.defaults.get(FIELD):  # It applies to the requests that have a format.
            return None
        raise RequestError("confidence needs a JSON format, or tools.", param=FIELD)
    return Recorder()


# Last, so that the calls have been parsed.
@hookimpl(trylast=True)
def gateway_transform(generation: Generation, model: Model) -> Transform | None:
    if not generation.fields.get(FIELD):
        return None
    return partial(_report, generation, model.require_tokenizer(FIELD))


async def _report(
    generation: Generation, tokenizer: Tokenizer, events: AsyncIterator[Event]
) -> AsyncGenerator[Event, None]:
    choices, aside = defaultdict[int, list[Delta]](list), generation.outline.aside
    async for event in events:
        if isinstance(event, Delta):
            own = [it for it in event.tokens if it.notes and not (aside and it.part == aside.name)]
            choices[event.index].append(replace(event, tokens=tuple(own)))
            event = replace(event, tokens=tuple(map(_without_note, event.tokens)))
            if event.finish_reason:
                [whole] = Delta.join(choices.pop(event.index))
                found = await asyncio.to_thread(dict, _values(whole, generation, tokenizer))
                event = event.adding({FIELD: found})
        yield event


def _without_note(token: Token) -> Token:
    return replace(token, notes={k: it for k, it in (token.notes or {}).items() if k != FIELD})


def _values(
    whole: Delta, generation: Generation, tokenizer: Tokenizer
) -> Iterator[tuple[str, Any]]:
    def piece(token: int) -> bytes:
        return b"\n" if token in tokenizer.end_tokens else tokenizer.pieces[token]

    def step(token: Token) -> Step:
        others, chances = (token.notes or {})[FIELD]
        pairs = zip(map(piece, others.tolist()), chances.tolist(), strict=True)
        return Step(piece(token.id), list(pairs))

    def described(leaf: Leaf, schema: Any, start: int, own: bytes) -> Any:
        options = {spelt_like(own, leaf.value, it): it for it in options_at(schema, leaf.path)}
        return steps.describe(start, own, options)

    steps, answer = Steps(list(map(step, whole.tokens))), generation.outline.answer
    if answer and answer.kind in ("json", "json_object") and not whole.tool_calls:
        base = max(steps.text.rfind(text := whole.text.encode()), 0)
        for leaf in leaves_of(text):
            if found := described(leaf, answer.value, base + leaf.start, leaf.literal):
                yield leaf.pointer, found
    schemas = (
        {it.name: it.parameters for it in generation.tools.offered} if generation.tools else {}
    )
    cursor = sum(len(piece(it.id)) for it in takewhile(lambda it: not it.part, whole.tokens))
    for call in whole.tool_calls:
        cursor = max(steps.text.find((call.name or "").encode(), cursor), cursor)
        for leaf in leaves_of(call.arguments.encode()):
            if place := _find(leaf, steps.text, cursor):
                cursor = place.end()
                if found := described(leaf, schemas.get(call.name), place.start(), place[0]):
                    yield f"/tool_calls/{call.index}{leaf.pointer}", found


def _find(leaf: Leaf, text: bytes, cursor: int) -> re.Match[bytes] | None:
    """Where the model wrote it, after its key. Many formats of calls are not JSON."""
    if isinstance(key := leaf.path[-1] if leaf.path else None, str):
        at = text.find(key.encode(errors="replace"), cursor)
        cursor = at + len(key.encode(errors="replace")) if at >= 0 else cursor
    bare = str(leaf.value).encode(errors="replace")
    spellings = re.escape(leaf.literal) + rb"|(?<![\w/])%b(?!\w)" % re.escape(bare) * bool(bare)
    return re.compile(spellings).search(text, cursor)

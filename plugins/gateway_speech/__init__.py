"""Speech to text: OpenAI's `/v1/audio/transcriptions` and `/translations`, on Whisper."""

import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import BaseModel, Field

from gateway import (
    Delta,
    Endpoint,
    Event,
    Exchange,
    Gateway,
    Generation,
    LogitsProcessor,
    Model,
    Pipeline,
    Search,
    Speech,
    Transform,
    hookimpl,
)
from gateway_speech.request import AudioRequest
from gateway_speech.routes import ON_PROGRESS, OnProgress, respond
from gateway_speech.transcriber import FORMATTED
from gateway_speech.whisper import (
    Align,
    Alignment,
    Decode,
    Detect,
    Detection,
    Dictation,
    Vocabulary,
)

USUAL_BEAMS = 5


class SpeechToText:
    class Settings(BaseModel):
        max_bytes: int = Field(2**32, ge=1)
        max_seconds: float = Field(12 * 3600, gt=0)

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._vocabularies: dict[Model, Vocabulary] = {}

    @hookimpl
    def gateway_routes(self, gateway: Gateway) -> None:
        self._gateway = gateway

    @hookimpl
    def gateway_endpoints(self) -> list[Endpoint[Any]]:
        route = partial(Endpoint, content="form", max_bytes=self._settings.max_bytes)
        return [
            route(f"/v1/audio/{name}", AudioRequest, partial(self._respond, name), "completions")
            for name in ("transcriptions", "translations")
        ]

    @hookimpl
    def gateway_pipeline_methods(self) -> dict[str, Callable[..., Any]]:
        return {"transcribe": transcribe}

    @hookimpl
    @contextmanager
    def gateway_model_lifespan(self, model: Model) -> Iterator[None]:
        if model.capabilities.hears:
            self._vocabularies[model] = Vocabulary(model.require_tokenizer("model"))
        try:
            yield
        finally:
            self._vocabularies.pop(model, None)

    # Last, since other plugins may add to the context.
    @hookimpl(trylast=True)
    def gateway_prepare(self, generation: Generation, model: Model) -> Generation | None:
        speech, sampling = generation.prompt, generation.sampling
        if not isinstance(speech, Speech) or not (vocabulary := self._vocabularies.get(model)):
            return None
        if detect := generation.attached(Detect):
            vocabulary.require_languages(detect.languages)
            return replace(generation, prompt=replace(speech, ids=(vocabulary.start,)))
        align = generation.attached(Align)
        if not (task := align.decode if align else generation.attached(Decode)):
            return None
        if generation.outline.answer and not task.is_whole:
            raise generation.outline.answer.refusal(
                "a format needs a recording of 30 seconds at most"
            )
        if generation.compares_branches and not sampling.best_of:
            sampling = sampling.model_copy(update={"best_of": USUAL_BEAMS})
        speech = replace(speech, ids=vocabulary.prompt(task, speech.context))
        return replace(generation, prompt=speech, sampling=sampling)

    @hookimpl
    def gateway_logits_processor(
        self, generation: Generation, model: Model
    ) -> LogitsProcessor | None:
        if align := generation.attached(Align):
            return Dictation(align.tokens)
        if not (task := generation.attached(Decode)):
            return None
        return self._vocabularies[model].rules(task, has_format=bool(generation.outline.answer))

    @hookimpl
    def gateway_search(self, generation: Generation, model: Model) -> Search | None:
        if detect := generation.attached(Detect):
            return Detection(detect, self._vocabularies[model])
        align = generation.attached(Align)
        return Alignment(align) if align else None

    @hookimpl
    def gateway_transform(self, generation: Generation) -> Transform | None:
        return (
            _note_the_format if generation.attached(Decode) and generation.outline.answer else None
        )

    async def _respond(self, route: str, exchange: Exchange[AudioRequest]) -> None:
        translates = route == "translations"
        await respond(self._gateway, self._settings.max_seconds, exchange, translates=translates)


async def _note_the_format(events: AsyncIterator[Event]) -> AsyncGenerator[Event, None]:
    async for event in events:
        is_last = isinstance(event, Delta) and event.finish_reason
        yield event.adding({FORMATTED: True}) if isinstance(event, Delta) and is_last else event


def transcribe(
    pipeline: Pipeline,
    file: str | os.PathLike[str] | BinaryIO,
    *,
    translate: bool = False,
    on_progress: OnProgress | None = None,
    **fields: Any,
) -> Any:
    """What the route answers with: a dict, or the text for the formats that are text."""
    with ExitStack() as stack:
        if isinstance(file, str | os.PathLike):
            file = stack.enter_context(Path(file).open("rb"))
        stack.callback(ON_PROGRESS.reset, ON_PROGRESS.set(on_progress))
        route = "translations" if translate else "transcriptions"
        return pipeline.post(f"/v1/audio/{route}", {**fields, "file": file})

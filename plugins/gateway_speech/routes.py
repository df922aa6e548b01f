"""Answers a request for a transcription or a translation."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from typing import TypeAlias

import numpy as np

from gateway import Exchange, Gateway, Generation, Speech
from gateway_speech import audio, formats
from gateway_speech.request import TIMED_FORMATS, UNCUT, AudioRequest
from gateway_speech.transcriber import Transcriber
from gateway_speech.transcript import Heard
from gateway_speech.windows import LONGEST, windows_of

OnProgress: TypeAlias = Callable[[float, float], object]
"""Takes the seconds that are done, and those of the whole recording."""
ON_PROGRESS: ContextVar[OnProgress | None] = ContextVar("on_progress", default=None)
# A request may take this many times as long as its recording, on top of the usual limit.
SLOWEST = 4
TEXT = "text/plain; charset=utf-8"


async def respond(
    gateway: Gateway, max_seconds: float, exchange: Exchange[AudioRequest], *, translates: bool
) -> None:
    body = exchange.body
    if body.chunking_strategy not in (None, "auto"):
        exchange.omit("chunking_strategy")
    asked = Generation(
        Speech(np.empty(0, np.float32), body.prompt),
        body.model,
        body.extract(temperature=0.0).model_copy(update=UNCUT),
        fields=exchange.fields,
        stream=False,
        cache_scope=body.cache_salt,
        cache_on_disk=False,
    )
    asked = exchange.with_fields(asked)
    seconds = await asyncio.to_thread(audio.measure, body.file.file, max_seconds)
    exchange.allow(SLOWEST * seconds)
    transcriber = Transcriber(
        gateway,
        asked,
        languages=(body.language,) if body.language else tuple(body.languages),
        translates=translates,
        times_words=body.format in TIMED_FORMATS,
        is_whole=seconds * Speech.RATE <= LONGEST,
    )
    windows = windows_of(audio.decode(body.file.file, max_seconds))
    async with aclosing(transcriber.hear(windows)) as results:
        if body.stream:
            return await _stream(exchange, results)
        transcript: list[Heard] = []
        async for done, heard in results:
            transcript += heard
            if on_progress := ON_PROGRESS.get():
                on_progress(min(done, seconds), seconds)
    match body.format:
        case "json":
            await exchange.send(formats.as_json(transcript, body) | formats.usage(seconds))
        case "verbose_json":
            reply = await asyncio.to_thread(
                formats.as_verbose, transcript, body, seconds, translates=translates
            )
            await exchange.send(reply | formats.usage(seconds))
        case "text":
            await exchange.send(formats.whole_text(transcript) + "\n", TEXT)
        case "srt" | "vtt":
            subtitles = await asyncio.to_thread(
                formats.as_subtitles, transcript, is_vtt=body.format == "vtt"
            )
            await exchange.send(subtitles, TEXT)


async def _stream(
    exchange: Exchange[AudioRequest], results: AsyncIterator[tuple[float, list[Heard]]]
) -> None:
    """It begins with the first window's text, so that a refusal is still an HTTP error."""
    body, transcript = exchange.body, list[Heard]()
    result = await anext(results, None)
    async with exchange.stream() as send:
        while result:
            for heard in result[1]:
                delta = formats.joining(heard, is_first=not transcript)
                scores = {"logprobs": formats.logprobs_of([heard])} if body.include else {}
                await send({"type": "transcript.text.delta", "delta": delta, **scores})
                transcript.append(heard)
            result = await anext(results, None)
        await send({"type": "transcript.text.done", **formats.as_json(transcript, body)})

"""Hears a recording's windows together, checks what comes of each, and gives them in order."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from gateway import Delta, Gateway, Generation, Sampling, Speech
from gateway_speech.loops import ends_in_a_loop
from gateway_speech.request import UNCUT
from gateway_speech.transcript import (
    Heard,
    mean_logprob,
    timed_words,
    without_annotations,
)
from gateway_speech.whisper import Align, Decode, Detect, Detected
from gateway_speech.windows import FRAME, Window

WINDOWS_AT_ONCE = 8
FORMATTED = "has_format"
"""In a delta's `extra`: the text is held to a format, so it is taken as it comes."""
# By the chance of no speech: speech is in doubt, is unlikely, and is ruled out.
DOUBTFUL, UNLIKELY, RULED_OUT = 0.3, 0.6, 0.9
LEAST_CLARITY = 0.75
# In doubt, words need a mean logprob of this plus the chance of no speech. Invented ones have less.
LEAST_LOGPROB = -1.4
SHORTEST_TO_HALVE = 4  # Seconds.
RETRY = {"temperature": 0.4, "frequency_penalty": 0.5, "seed": 0}
# A window keeps the language of the one before it, unless that has less than this chance.
LEAST_CHANCE = 0.02
ONE_CHOICE = Sampling(best_of=1, **UNCUT)


@dataclass
class Transcriber:
    gateway: Gateway
    asked: Generation
    """With the client's fields, and its `prompt` as the context."""
    languages: tuple[str, ...]
    translates: bool
    times_words: bool
    is_whole: bool
    """Whether the recording fits one window."""
    _last_language: asyncio.Future[str | None] | None = field(default=None, init=False)

    async def hear(
        self, windows: Iterator[Window]
    ) -> AsyncGenerator[tuple[float, list[Heard]], None]:
        """Each window's end in seconds, with what was heard in it."""
        running: deque[tuple[float, asyncio.Task[list[Heard]]]] = deque()
        try:
            while window := await asyncio.to_thread(next, windows, None):
                running.append((window.end / Speech.RATE, self._begin(window)))
                while running and (len(running) == WINDOWS_AT_ONCE or running[0][1].done()):
                    yield running[0][0], await running[0][1]
                    running.popleft()
            if not self._last_language:  # The model must be a right one even for silence.
                await self._detect(Window(0, np.zeros(FRAME, np.float32)))
            for end, task in running:
                yield end, await task
        finally:
            for _, task in running:
                task.cancel()
            await asyncio.gather(*(task for _, task in running), return_exceptions=True)

    def _begin(self, window: Window) -> asyncio.Task[list[Heard]]:
        before, own = self._last_language, asyncio.Future[str | None]()
        self._last_language = own

        async def hear() -> list[Heard]:
            found = await self._detect(window)
            language = await before if before else None
            if not _is_in_doubt(found) and found.chances.get(language or "", 0) < LEAST_CHANCE:
                language = found.language
            own.set_result(language)
            if not language or found.chances[language] < LEAST_CHANCE:
                language = found.language
            return await self._decode(window, language, found)

        return asyncio.create_task(hear())

    async def _detect(self, window: Window) -> Detected:
        return Detected(**(await self._ask(window, Detect(self.languages))).extra["detected"])

    async def _decode(self, window: Window, language: str, found: Detected) -> list[Heard]:
        no_speech, sampling = found.no_speech, self.asked.sampling
        if no_speech > RULED_OUT:
            return []
        task = Decode(language, self.translates, _is_in_doubt(found), self.is_whole)
        whole = await self._ask(window, task, sampling)
        is_free = not whole.extra.get(FORMATTED)
        if is_stuck := is_free and _is_a_loop(whole):
            if window.seconds > SHORTEST_TO_HALVE:
                halves = [
                    await self._decode(half, language, await self._detect(half))
                    for half in window.halves()
                ]
                return [*halves[0], *halves[1]]
            # It may be no loop, but a long word said twice, so this time it runs to its own end.
            sampling = sampling.model_copy(update=RETRY)
            again = await self._ask(window, replace(task, ends_loops=False), sampling)
            is_stuck = again.finish_reason != "stop"
            whole = whole if is_stuck else again
        tokens = tuple(token for token in whole.tokens if token.visible)
        if is_free and _is_in_doubt(found):
            tokens = without_annotations(tokens)
            if is_stuck or mean_logprob(whole.tokens) < LEAST_LOGPROB + no_speech:
                return []
        elif no_speech > UNLIKELY:
            return []
        heard = Heard(window.start / Speech.RATE, language, no_speech, sampling.temperature, tokens)
        if not any(map(str.isalnum, heard.text)):
            return []
        if not self.times_words:
            return [heard]
        align = Align(task, tuple(token.id for token in tokens), -(-len(window.samples) // FRAME))
        starts = (await self._ask(window, align)).extra["starts"]
        written = "en" if self.translates else language
        return [replace(heard, words=tuple(timed_words(tokens, starts, window, written)))]

    async def _ask(self, window: Window, task: object, sampling: Sampling | None = None) -> Delta:
        """Only a decoding has a `sampling`, and with it the client's fields and context."""
        asked = self.asked
        assert isinstance(asked.prompt, Speech)
        if sampling:
            prompt = replace(asked.prompt, samples=window.samples)
            asked = replace(asked, prompt=prompt, sampling=sampling, logprobs=0)
        else:
            prompt = Speech(window.samples)
            asked = replace(
                asked, prompt=prompt, sampling=ONE_CHOICE, fields={}, takes_default_fields=False
            )
        async with self.gateway.generate(asked.attach(task)) as reply:
            return Delta.join([it async for it in reply.events if isinstance(it, Delta)])[0]


def _is_in_doubt(found: Detected) -> bool:
    return found.no_speech > DOUBTFUL or found.clarity < LEAST_CLARITY


def _is_a_loop(whole: Delta) -> bool:
    return whole.finish_reason != "stop" or ends_in_a_loop(
        token.id for token in whole.tokens if token.visible
    )

"""Cuts a recording into windows that Whisper can hear, in the pauses between words."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from gateway import Speech
from gateway_speech.audio import Samples

FRAME = Speech.RATE // 50  # As long as one of the model's rows.
LONGEST = 30 * Speech.RATE
EARLIEST_CUT = 18 * Speech.RATE
PAUSE_FRAMES = 15
# A later cut may be in a slightly louder pause, since fewer windows are quicker. In dB a second.
LATENESS = 0.25
# Silence is under the first level, or is under the second and far below the loudest sound. In dB.
INAUDIBLE, QUIET, BELOW_LOUDEST = -80, -50, 30
# After this long a silence Whisper may stop listening, so the window ends there.
LONG_SILENCE_FRAMES = 125
MARGIN_FRAMES = 25


@dataclass(frozen=True, eq=False)
class Window:
    start: int
    """In samples, from the start of the recording."""
    samples: Samples

    @property
    def end(self) -> int:
        return self.start + len(self.samples)

    @property
    def seconds(self) -> float:
        return len(self.samples) / Speech.RATE

    def cut(self, at: int) -> tuple[Self, Self]:
        kind = type(self)
        return kind(self.start, self.samples[:at]), kind(self.start + at, self.samples[at:])

    def halves(self) -> tuple[Self, Self]:
        size = len(self.samples)
        return self.cut(_quietest(self.samples, size // 3, 2 * size // 3))


def levels(samples: Samples) -> Samples:
    """Of each frame, in dB."""
    frames = np.pad(samples, (0, -len(samples) % FRAME), "edge").reshape(-1, FRAME)
    found: Samples = 10 * np.log10(frames.var(1) + np.float32(1e-12))
    return found


def windows_of(blocks: Iterable[Samples]) -> Iterator[Window]:
    """Every sample is in one, except those of long silences. One that fits is kept whole."""
    rest, is_whole = Window(0, np.empty(0, np.float32)), True
    for block in blocks:
        rest = Window(rest.start, np.concatenate((rest.samples, block)))
        while len(rest.samples) > LONGEST:
            window, rest = _first_window(rest)
            is_whole = False
            yield from _if_audible(window)
    while len(rest.samples):
        window, rest = rest.cut(len(rest.samples)) if is_whole else _first_window(rest)
        yield from _if_audible(window)


def _first_window(rest: Window) -> tuple[Window, Window]:
    """It may be a silence."""
    heard = levels(rest.samples[:LONGEST])
    sounds = np.flatnonzero(heard >= max(min(heard.max() - BELOW_LOUDEST, QUIET), INAUDIBLE))
    first = int(sounds[0]) if len(sounds) else len(heard)
    if first > LONG_SILENCE_FRAMES:
        silence, rest = rest.cut((first - MARGIN_FRAMES) * FRAME)
        return Window(silence.start, silence.samples[:0]), rest
    gaps = np.flatnonzero(np.diff(sounds, append=len(heard)) > LONG_SILENCE_FRAMES)
    if len(gaps):
        return rest.cut((int(sounds[gaps[0]]) + MARGIN_FRAMES) * FRAME)
    if len(rest.samples) <= LONGEST:
        return rest.cut(len(rest.samples))
    return rest.cut(_quietest(rest.samples, EARLIEST_CUT, LONGEST))


def _if_audible(window: Window) -> Iterator[Window]:
    if len(window.samples) and levels(window.samples).max() >= INAUDIBLE:
        yield window


def _quietest(samples: Samples, start: int, end: int) -> int:
    power = 10 ** (levels(samples[start:end]) / 10)
    pauses = 10 * np.log10(np.convolve(power, np.ones(PAUSE_FRAMES), "valid"))
    pauses = pauses.clip(min=pauses.max() - BELOW_LOUDEST)  # A pause is a pause, however quiet.
    seconds = np.arange(len(pauses)) * FRAME / Speech.RATE
    return start + (int((pauses - LATENESS * seconds).argmin()) + PAUSE_FRAMES // 2) * FRAME

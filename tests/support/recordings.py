"""Recordings of real people, and music, from Debian's packages. `scripts/test` unpacks them."""

import gzip
import io
import re
import shutil
import wave
from functools import cache

import numpy as np
import pytest

from tests.support.pages import ROOT

RATE = 16_000
SHARE = ROOT / ".venv/recordings/usr/share"
SPHINX = SHARE / "pocketsphinx/test/data"
needs_recordings = pytest.mark.skipif(
    not shutil.which("apt-get"), reason="The recordings come from Debian's packages."
)


def wav(samples):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes((np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


def read(path):
    """At 16 kHz. Those at 8 kHz are padded in the frequency domain."""
    with wave.open(str(path)) as reader:
        samples = np.frombuffer(reader.readframes(reader.getnframes()), "<i2") / 32768
        factor = RATE // reader.getframerate()
    return (factor * np.fft.irfft(np.fft.rfft(samples), factor * len(samples))).astype(np.float32)


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


@cache
def sentences():
    """Five from a LibriVox reading of Sense and Sensibility, each with its words."""
    return _transcribed(SPHINX / "librivox/transcription")


@cache
def cards():
    return _transcribed(SPHINX / "cards/cards.transcription")


@cache
def announcements(language="en"):
    """Asterisk's, spoken by Allison Smith: those of six words or more, each with its words."""
    listing = SHARE / f"doc/asterisk-core-sounds-{language}/core-sounds-{language}.txt.gz"
    [folder] = (SHARE / "asterisk/sounds").glob(f"{language}_*_Allison")
    lines = gzip.decompress(listing.read_bytes()).decode(errors="replace")
    return [
        (read(folder / f"{name}.wav"), text)
        for name, text in re.findall(r"^([\w-]+): ([^\[(<*#\n]+)$", lines, re.MULTILINE)
        if len(text.split()) >= 6 and (folder / f"{name}.wav").exists()
    ]


@cache
def music():
    return [read(path) for path in sorted((SHARE / "asterisk/moh").glob("*.wav"))]


def _transcribed(listing):
    pairs = re.findall(r"<s> (.*?) +</s> \((.*)\)", listing.read_text())
    return [(read(listing.parent / f"{name}.wav"), text) for text, name in pairs]

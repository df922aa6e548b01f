"""Recordings of real people, and music, from Debian's packages. `scripts/test` unpacks them."""

import difflib
import gzip
import io
import re
import shutil
import wave
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.pages import ROOT

RATE, WHISPER = 16_000, "openai/whisper-tiny"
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


def words(text):
    text = text.lower().replace("mr.", "mister").replace("10", "ten")
    return re.findall(r"[\w']+", text)


def errors(said, heard):
    """Words that must be added, removed or changed."""
    matcher = difflib.SequenceMatcher(None, words(said), words(heard), autojunk=False)
    changes = (it for it in matcher.get_opcodes() if it[0] != "equal")
    return sum(max(end - start, stop - begin) for _, start, end, begin, stop in changes)


def encoded(samples, container, codec, *, rate=48_000, has_video=False, is_live=False, delay=0):
    """In stereo. A live file is written without seeking, as a browser's is."""
    import av

    file = io.BytesIO()
    target = SimpleNamespace(write=file.write) if is_live else file
    with av.open(target, "w", container) as writer:
        video = writer.add_stream("mpeg4", 1, width=32, height=32) if has_video else None
        stream = writer.add_stream(codec, rate, layout="stereo")
        if video:
            picture = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
            writer.mux([*video.encode(picture), *video.encode(None)])
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
        frame.sample_rate, frame.pts = RATE, delay * RATE
        writer.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()

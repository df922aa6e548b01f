"""The parts that need no model: files, windows, loops and the warp."""

import io
import itertools
import tracemalloc

import numpy as np
import pytest

from gateway import RequestError, Token
from gateway_speech import audio
from gateway_speech.alignment import warp
from gateway_speech.formats import as_subtitles
from gateway_speech.loops import ends_in_a_loop
from gateway_speech.transcript import Heard, Word, text_of, without_annotations
from gateway_speech.windows import windows_of
from tests.support.recordings import RATE, encoded, silence, wav
from tests.support.upstream import mock_upstream

TIMES = np.arange(6 * RATE) / RATE
TONE = 0.3 * np.sin(2 * np.pi * 440 * TIMES) * (TIMES > 2)
FILES = {
    "flac": {"container": "flac", "codec": "flac"},
    "mp3": {"container": "mp3", "codec": "mp3", "rate": 44_100},
    "mp4": {"container": "mp4", "codec": "aac", "has_video": True},
    "m4a": {"container": "ipod", "codec": "aac"},
    "ogg": {"container": "ogg", "codec": "libopus"},
    "wav": {"container": "wav", "codec": "pcm_s24le", "rate": 8000},
    "webm": {"container": "webm", "codec": "libopus"},
    "mpeg": {"container": "mpeg", "codec": "mp2"},
    "live webm": {"container": "webm", "codec": "libopus", "is_live": True},
    "live wav": {"container": "wav", "codec": "pcm_s16le", "is_live": True},
}


def read(data, max_seconds=60):
    file = io.BytesIO(data)
    return audio.measure(file, max_seconds), np.concatenate([*audio.decode(file, max_seconds)])


@pytest.mark.parametrize("kind", FILES)
def test_every_format_gives_the_same_sound_at_the_same_time(kind):
    seconds, samples = read(encoded(TONE, **FILES[kind]))
    assert (seconds, len(samples) / RATE) == pytest.approx((6, 6), abs=0.1)
    assert (abs(samples) > 0.1).argmax() / RATE == pytest.approx(2, abs=0.05)
    assert abs(np.fft.rfft(samples[3 * RATE : 4 * RATE])).argmax() == 440


@pytest.mark.parametrize("kind", ["flac", "mp3", "mp4", "m4a", "ogg", "wav", "webm"])
def test_a_file_that_is_cut_short_is_refused(kind):
    data = encoded(TONE + np.random.default_rng(0).normal(0, 0.05, len(TONE)), **FILES[kind])
    with pytest.raises(RequestError, match="cut short"):
        read(data[: len(data) * 3 // 5])


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "it is empty"),
        (b"Dear diary,\n" * 99, "not audio"),
        (wav([]), "no sound|not audio"),
        (wav(silence(61)), "limit of 60 seconds"),
    ],
    ids=["empty", "text", "no samples", "long"],
)
def test_a_bad_file_is_named(data, problem):
    with pytest.raises(RequestError, match=problem) as caught:
        read(data)
    assert caught.value.param == "file"


def test_joined_files_keep_both_parts_and_a_late_sound_keeps_its_time():
    seconds, samples = read(2 * encoded(TONE, "mpegts", "aac"))
    assert (seconds, len(samples) / RATE) == pytest.approx((12, 12), abs=0.2)
    assert abs(samples[9 * RATE : 11 * RATE]).max() > 0.1
    seconds, samples = read(encoded(TONE, "matroska", "flac", has_video=True, delay=3))
    assert (seconds, (abs(samples) > 0.1).argmax() / RATE) == pytest.approx((9, 5), abs=0.05)


@pytest.mark.parametrize(
    ("written", "said"),
    [
        (" [Music] Hello (sighs) there *cough* ♪", " Hello there"),
        *((it, it) for it in (" Oh sh*t, a 401(k) and f***ing more.", " One (two and three")),
    ],
)
def test_only_whole_notes_are_removed(written, said):
    tokens = [Token(0, letter.encode()) for letter in written]
    assert text_of(without_annotations(tokens)) == said


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.wav").write_bytes(wav(TONE))
    asked = []
    with mock_upstream() as server:
        server.listing = asked.append
        head = "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n"
        for text in (
            "ffconcat version 1.0\nfile own.wav\n",
            f"{head}{tmp_path}/own.wav\n#EXT-X-ENDLIST\n",
            f"{head}{server.url}/a.ts\n#EXT-X-ENDLIST\n",
        ):
            with pytest.raises(RequestError, match="not audio"):
                read(text.encode())
    assert not asked


@pytest.mark.parametrize("seed", range(5))
def test_windows_hold_every_word_once_and_whole_at_its_own_time(seed):
    chance, parts = np.random.default_rng(seed), []
    for _ in range(90):
        pause = chance.choice([0.4, 1, 4, 45], p=[0.7, 0.2, 0.07, 0.03])
        parts += [chance.normal(0, 0.1, round(chance.uniform(0.2, 6) * RATE)), silence(pause)]
    samples = np.concatenate(parts).astype(np.float32)
    counts = np.zeros(len(samples), int)
    for window in windows_of(np.array_split(samples, len(samples) // RATE)):
        assert window.seconds <= 30
        assert np.array_equal(window.samples, samples[window.start : window.end])
        assert window.samples[-1] == 0
        counts[window.start : window.end] += 1
    assert counts.max() == counts[samples != 0].min() == 1


def test_an_hour_neither_drifts_nor_fills_the_memory():
    samples = silence(3600)
    for second in (1, 1800, 3598):
        samples[second * RATE :][:RATE] = TONE[-RATE:]
    file = io.BytesIO(encoded(samples, "wav", "pcm_u8", rate=11_025))
    tracemalloc.start()
    windows = windows_of(audio.decode(file, 3600))
    starts = [(it.start + (abs(it.samples) > 0.1).argmax()) / RATE for it in windows]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert starts == pytest.approx([1, 1800, 3598], abs=0.005)
    assert peak < samples.nbytes / 10


def test_a_loop_is_a_phrase_twice_in_a_row_or_a_short_one_many_times():
    phrase = list(range(100, 120))
    assert ends_in_a_loop([1, 2, *phrase, *phrase])
    assert ends_in_a_loop([1, *[7, 8] * 9])
    assert not ends_in_a_loop([1, *[7, 8] * 5])
    assert not ends_in_a_loop([*phrase, 1, 2, *phrase])
    assert not ends_in_a_loop([])


def test_the_warp_finds_the_cheapest_of_all_paths():
    def cheapest(costs, starts):
        """Each row runs up to the next one's start, or to the column before that."""
        ends = [*({at, max(at - 1, start)} for start, at in itertools.pairwise(starts)), {5}]
        rows = zip(costs, starts, ends, strict=True)
        return sum(min(row[start : end + 1].sum() for end in own) for row, start, own in rows)

    for seed in range(30):
        costs = np.random.default_rng(seed).normal(size=(4, 6))
        paths = ((0, *it) for it in itertools.combinations_with_replacement(range(6), 3))
        assert cheapest(costs, warp(costs)) == pytest.approx(
            min(cheapest(costs, it) for it in paths)
        )


def test_a_text_cannot_become_a_subtitles_markup():
    token = Token(1, b" <b>a</b> &\n\n2\n00:01 --> 00:02")
    heard = [Heard(0, "en", 0, 0, (token,), (Word((token,), 3661.5, 3662),))]
    vtt = "WEBVTT\n\n01:01:01.500 --> 01:01:02.000\n&lt;b>a&lt;/b> &amp; 2 00:01 -> 00:02\n\n"
    assert as_subtitles(heard, is_vtt=True) == vtt
    srt = "1\n01:01:01,500 --> 01:01:02,000\n<b>a</b> & 2 00:01 -> 00:02\n\n"
    assert as_subtitles(heard, is_vtt=False) == srt

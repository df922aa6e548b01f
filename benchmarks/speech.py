"""Whisper, against faster-whisper at int8: python -m benchmarks.speech [SOURCE]

It needs `pip install faster-whisper jiwer piper-tts`, and the recordings from `scripts/test`.
"""

import argparse
import io
import random
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from uuid import uuid4

import jiwer
import numpy as np
import openai
from ctranslate2.converters import TransformersConverter
from faster_whisper import BatchedInferencePipeline, WhisperModel
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig
from transformers import WhisperTokenizer

from gateway_common.cores import usable_cores
from tests.support import recordings
from tests.support.process import gateway_process
from tests.support.recordings import RATE, silence, wav

PARTS = ("long", "short", "errors", "silence", "names")
VOICES = (
    "en/en_US/ljspeech/medium/en_US-ljspeech-medium",
    "en/en_US/john/medium/en_US-john-medium",
)
# The bias was tuned on the first. Each request lists all of a set, and says one of them, or none.
NAMES = {
    "tuning": "Kowalczyk Oyelaran Thackeray Nakagawa Bergstrom Achterberg Villanueva Szymanski "
    "Kaelyn Jaxson Marguerite Tremaine Zenodo Grafana Kubeflow Lisinopril",
    "reported": "Okonkwo Dvorak Halloran Matsumoto Lindqvist Vanderhoeven Echeverria Petrosyan "
    "Kathryne Brayden Anneliese Deshawn Zotero Kibana Terraform Metoprolol",
}
FRAMES = (
    "I spoke to {} about the budget on Tuesday.",
    "Could you send the latest report to {} before lunch?",
    "Nobody here has heard of {}, as far as I know.",
    "We should ask whether {} is the right choice.",
)
NAMELESS = (
    "Catherine was held up on the terrace for a moment.",
    "The village never had a marquee before the storm.",
    "Jack's son drew a graph on a cube of paper.",
    "The metro police came to the cabana at dawn.",
)


class Peers:
    """Each takes the bytes of a file, and gives its text."""

    def __init__(self, source, url, folder, beams):
        files = ["tokenizer.json", "preprocessor_config.json"]
        TransformersConverter(source, copy_files=files).convert(
            folder, quantization="int8", force=True
        )
        self._load = partial(WhisperModel, folder, "cpu", compute_type="int8")
        self._model, self._beams = self._load(cpu_threads=usable_cores()), beams
        self._workers = self._load(cpu_threads=1, num_workers=usable_cores())
        self._sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=3600)

    def ours(self, file, kind="json", keywords=()):
        fields = {"use_beam_search": True, "best_of": self._beams} if self._beams > 1 else {}
        fields |= {"keywords": keywords} if keywords else {}
        fields["cache_salt"] = uuid4().hex  # Or a second round would skip the encoder.
        create = partial(self._sdk.audio.transcriptions.create, model="default", extra_body=fields)
        return create(file=("speech.wav", file), response_format=kind).text

    def transcribe(self, file, keywords=(), model=None):
        options = {"beam_size": self._beams, "hotwords": ", ".join(keywords) or None}
        segments, _ = (model or self._model).transcribe(io.BytesIO(file), **options)
        return "".join(each.text for each in segments)

    def batched(self, file):
        return self.transcribe(file, model=BatchedInferencePipeline(self._model))

    def on_workers(self, file):
        return self.transcribe(file, model=self._workers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="openai/whisper-base")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--beams", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--names", choices=NAMES, default="reported")
    flags = parser.parse_args()
    normalize = WhisperTokenizer.from_pretrained(flags.source).normalize

    def error_rate(said, heard):
        return jiwer.wer([*map(normalize, said)], [*map(normalize, heard)])

    with gateway_process(flags.source) as server, tempfile.TemporaryDirectory() as folder:
        peers = Peers(flags.source, server.url, folder, flags.beams)
        both = {"ours": peers.ours, "transcribe": peers.transcribe}
        first = wav(recordings.sentences()[0][0])
        for run in (*both.values(), peers.batched, partial(peers.ours, kind="verbose_json")):
            run(first)
        if "long" in flags.parts:
            timed = {"ours, with times": partial(peers.ours, kind="verbose_json")}
            runs = timed | both | {"batched": peers.batched}
            race("ten minutes", [ten_minutes()], runs, 1, error_rate)
        if "short" in flags.parts:
            clips = recordings.sentences() + recordings.announcements()[:3]
            race("one sentence", clips[:1], both, flags.rounds, error_rate)
            runs = both | {"a worker a core": peers.on_workers}
            race("eight at once", clips, runs, flags.rounds, error_rate)
        if "errors" in flags.parts:
            clips = recordings.sentences() + recordings.cards() + recordings.announcements()[::5]
            race(f"{len(clips)} clips", clips, both, 1, error_rate)
        if "silence" in flags.parts:
            count_invented(both)
        if "names" in flags.parts:
            count_names(both, NAMES[flags.names].split())


def ten_minutes():
    chance, clips = random.Random(1), recordings.sentences() + recordings.announcements()
    chance.shuffle(clips)
    parts, said = [], []
    while sum(map(len, parts)) < 600 * RATE:
        samples, text = clips.pop()
        parts += [samples, silence(chance.uniform(0.1, 0.8))]
        said.append(text)
    return np.concatenate(parts), " ".join(said)


def race(title, clips, runs, rounds, error_rate):
    """A round gives each run all of the clips, eight at a time."""
    files, seconds = [wav(samples) for samples, _ in clips], {name: [] for name in runs}
    errors, length = {}, sum(len(samples) for samples, _ in clips) / RATE
    for _ in range(rounds):
        for name, run in runs.items():
            with ThreadPoolExecutor(8) as threads:
                start = time.perf_counter()
                heard = list(threads.map(run, files))
                seconds[name].append(time.perf_counter() - start)
            errors[name] = error_rate([text for _, text in clips], heard)
    for name, times in seconds.items():
        ratio = statistics.median(np.divide(times, next(iter(seconds.values()))))
        speed = f"{length / statistics.median(times):5.1f} x real time"
        print(
            f"{title:16}{name:20}{speed}  {ratio:.2f} x the time  {errors[name]:.1%} wrong",
            flush=True,
        )


def count_invented(runs):
    noise = np.random.default_rng(1).normal(size=20 * RATE)
    sounds = [silence(20), 0.002 * noise, 0.1 * noise]
    sounds += [piece[45 * RATE : 70 * RATE] for piece in recordings.music()]
    for name, run in runs.items():
        counts = [len(re.findall(r"\w+", run(wav(each)))) for each in sounds]
        print(
            f"{name:12}words in silence, two noises and five pieces of music: {counts}", flush=True
        )


def count_names(runs, names):
    """The speech is synthetic."""
    hub = partial(hf_hub_download, "rhasspy/piper-voices")
    voices = [PiperVoice.load(hub(f"{it}.onnx"), hub(f"{it}.onnx.json")) for it in VOICES]
    texts = [FRAMES[at % len(FRAMES)].format(name) for at, name in enumerate(names)] + [*NAMELESS]
    clips = [(spoken(voice, text), text) for text in texts for voice in voices]
    for name, run in runs.items():
        for keywords in ((), names) if name == "ours" else (names,):
            with ThreadPoolExecutor(8) as threads:
                heard = threads.map(partial(run, keywords=keywords), [file for file, _ in clips])
            pairs = list(zip((text for _, text in clips), heard, strict=True))
            found = [
                it in said for said, text in pairs for it in names if re.search(rf"\b{it}\b", text)
            ]
            title = f"{name}, {'with' if keywords else 'without'} the names"
            right = f"{sum(found)} of {len(names) * len(voices)} right"
            print(f"{title:32}{right}, {found.count(False)} false", flush=True)


def spoken(voice, text):
    chunks = list(voice.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0)))
    samples = np.concatenate([each.audio_float_array for each in chunks])
    length = len(samples) * RATE // chunks[0].sample_rate
    return wav(np.fft.irfft(np.fft.rfft(samples), length) * length / len(samples))


if __name__ == "__main__":
    main()

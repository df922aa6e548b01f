"""Whisper's runner, against transformers."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoProcessor, T5Config, WhisperForConditionalGeneration

from gateway import Pipeline, StartupError
from gateway.testing import check
from tests.support import recordings
from tests.support.recordings import RATE, WHISPER, wav

pytestmark = recordings.needs_recordings
TASK = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


@pytest.fixture(scope="module")
def true_logprobs():
    processor = AutoProcessor.from_pretrained(WHISPER)
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)

    @torch.inference_mode()
    def of(samples, ids):
        features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        given = torch.tensor([processor.tokenizer.convert_tokens_to_ids(TASK) + ids[:-1]])
        rows = model(features, decoder_input_ids=given).logits[0, 3:].log_softmax(-1)
        return rows[range(len(ids)), ids].tolist()

    return of


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.002), ("auto", 0.1)])
def test_beams_of_several_sounds_at_once_have_transformers_logprobs(
    true_logprobs, dtype, tolerance
):
    def hear(samples):
        fields = {"response_format": "verbose_json", "use_beam_search": True, "best_of": 3}
        return pipeline.transcribe(io.BytesIO(wav(samples)), **fields)["segments"]

    clips = [samples for samples, _ in recordings.sentences()[1:4]]
    # Room for two windows, so that one must wait or give way.
    options = {"dtype": dtype, "cache_tokens": 4000}
    with Pipeline(WHISPER, options=options) as pipeline, ThreadPoolExecutor() as threads:
        for samples, segments in zip(clips, threads.map(hear, clips), strict=True):
            expected = true_logprobs(samples, [id for it in segments for id in it["tokens"]])
            total = sum(it["avg_logprob"] * len(it["tokens"]) for it in segments)
            assert total / len(expected) == pytest.approx(np.mean(expected), abs=tolerance)


def test_it_passes_the_conformance_suite():
    report = check(WHISPER, options={"dtype": "float32"})
    assert report
    assert "trim, then feed" in [it.name for it in report.results if it.outcome == "pass"]


def test_another_model_with_an_encoder_is_refused(tmp_path):
    T5Config().save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="encoder"):
        Pipeline(str(tmp_path), backend="torch")

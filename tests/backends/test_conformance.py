"""The built-in backends pass the suite, and skip only what they do not claim."""

import pytest

from gateway.testing import check
from tests.support.checkpoints import save_checkpoint
from tests.support.gguf_files import as_gguf
from tests.support.lazy import transformers
from tests.support.reference import GPT2
from tests.support.server import float32

SMALL = {"cache_tokens": 160, "max_sequences": 5, "batch_tokens": 48}


def skipped(model):
    report = check(**model, tolerance=0.01)
    assert report
    return [result.name for result in report.results if result.outcome == "skip"]


def test_smollm2s_layout_and_vocabulary_pass_the_conformance_suite_on_llama_cpp(mini_folder):
    assert skipped(float32(mini_folder, "llama_cpp", **SMALL)) == []


def test_gpt2s_layout_and_vocabulary_pass_the_conformance_suite_on_torch(tmp_path):
    folder = save_checkpoint(tmp_path, transformers.AutoTokenizer.from_pretrained(GPT2), "gpt2")
    assert skipped(float32(folder, "torch", **SMALL)) == []


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gemma2", "gemma3_text"])
def test_packed_architectures_on_torch(toy, architecture):
    assert skipped(float32(toy(architecture), "torch", cache_tokens=1500)) == []


@pytest.mark.parametrize("architecture", ["mamba", "rwkv", "lfm2", "openai-gpt"])
def test_general_architectures_on_torch(toy, architecture):
    assert skipped(float32(toy(architecture), "torch", **SMALL)) == ["trim, then feed"]


@pytest.mark.parametrize(("architecture", "left"), [("mamba", ["trim, then feed"]), ("gemma2", [])])
def test_recurrent_and_windowed_models_on_llama_cpp(toy, architecture, left):
    model = {"source": str(as_gguf(toy(architecture))), "options": {"cache_tokens": 1024}}
    assert skipped(model) == left

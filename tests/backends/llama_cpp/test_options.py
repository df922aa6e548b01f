"""llama.cpp's own settings. Where they need a GPU, only the plan for one is tested."""

import random

import gguf
import llama_cpp
import numpy as np
import pytest

from gateway import Feed, StartupError
from gateway_llama_cpp import devices, memory
from tests.support.checkpoints import save_checkpoint
from tests.support.engines import serving
from tests.support.gguf_files import as_gguf, convert, rewrite
from tests.support.reference import Reference

IDS = list(range(5, 45))


def test_each_cache_type_takes_its_size_and_gives_the_same_model(load, tmp_path, sentencepiece):
    folder = save_checkpoint(tmp_path, sentencepiece, head_dim=32, initializer_range=0.05)
    expected, sizes = Reference(folder).logprobs(IDS)[-1], {}
    for kind, flash in [
        ("f32", None),
        ("f16", False),
        ("bf16", True),
        ("q8_0", None),
        ("q4_0", True),
    ]:
        runner = load(folder, kv_cache_type=kind, flash_attention=flash)
        [row] = runner.forward([Feed(0, 0, IDS, 1)])
        assert np.abs(row.normalized().values - expected).mean() < 0.05
        sizes[kind] = llama_cpp.llama_state_seq_get_size(runner._context, 0)
    assert sizes["f32"] > sizes["f16"] == sizes["bf16"] > sizes["q8_0"] > sizes["q4_0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_type": "q8_0", "flash_attention": False}, "flash_attention: a quantised"),
        ({"tensor_split": [3, 1]}, "tensor_split: it has 2 shares, and llama.cpp finds 0 GPUs"),
        ({"tensor_split": [0]}, "tensor_split: some GPU"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(load, tiny, monkeypatch, options, message):
    monkeypatch.setattr(devices, "GPUS", ())
    with pytest.raises(StartupError, match=message):
        load(tiny, **options)


def test_a_recurrent_models_sequences_fit_its_memory_unless_they_are_set(load, toy, monkeypatch):
    path, config = as_gguf(toy("mamba")), Reference(toy("mamba")).model.config
    values = config.intermediate_size * (config.state_size + config.conv_kernel - 1)
    assert load(path).capacity.sequences == 64
    monkeypatch.setattr(memory, "ALWAYS_AFFORDABLE_BYTES", 82 * config.num_hidden_layers * values)
    assert load(path).capacity.sequences == 20
    assert load(path, max_sequences=64).capacity.sequences == 64


def test_a_token_that_the_file_suppresses_is_never_sampled(tiny, tmp_path):
    def suppress(writer):
        kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT32
        writer.add_key_value("tokenizer.ggml.suppress_tokens", [100], *kinds)

    for add, is_sampled in ((lambda _: None, True), (suppress, False)):
        path = rewrite(convert(tiny), tmp_path / f"{is_sampled}.gguf", add)
        with serving({"source": str(path)}) as client:
            body = {"prompt_token_ids": [5], "logit_bias": {"100": 100}}
            assert (
                100 in client.http.post("/generate", json=body).json()["token_ids"]
            ) is is_sampled


@pytest.mark.parametrize("architecture", ["gemma2", "gemma3_text"])
def test_a_sliding_window_reuses_prefixes_and_takes_drafts_while_its_cells_are_recycled(
    toy, architecture
):
    reference = Reference(toy(architecture), attn_implementation="eager")
    options = {"cache_tokens": 256, "max_sequences": 4, "batch_tokens": 16}
    chance, cached, answers = random.Random(0), [], []
    openings = [chance.choices(range(97, 101), k=60) for _ in range(3)]
    with serving({"source": str(as_gguf(toy(architecture))), "options": options}) as client:
        runner = client.gateway.models[0].generator._worker._runner
        ask = runner.can_trim_to
        runner.can_trim_to = lambda *given: answers.append(ask(*given)) or answers[-1]
        for _ in range(30):
            prompt = chance.choice(openings)[: chance.randint(10, 60)] + chance.choices(b"ab", k=30)
            body = {"prompt_token_ids": prompt, "temperature": 0, "max_tokens": 20, "logprobs": 0}
            reply = client.http.post("/generate", json=body | {"ignore_eos": True}).json()
            rows = reference.logprobs(prompt + reply["token_ids"])[len(prompt) - 1 :]
            expected = [row[token] for row, token in zip(rows, reply["token_ids"], strict=False)]
            assert reply["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=0.01)
            usage = client.reply(prompt=[*prompt, 5], max_tokens=1)["usage"]
            cached.append(usage["prompt_tokens_details"]["cached_tokens"] == len(prompt))
    assert sum(cached) > 15
    assert set(answers) == {True, False}

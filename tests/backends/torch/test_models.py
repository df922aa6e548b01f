"""Architectures, checkpoints and options."""

import gc
import json
import shutil
import sys
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModel

from gateway import Feed, StartupError
from tests.support.checkpoints import byte_tokenizer, edit_json, save_checkpoint
from tests.support.reference import GPT2, Reference, assert_reads_like
from tests.support.server import running, user

PACKED, STATE = "in packed batches", "one sequence at a time, on its own state"
TOGETHER = "decoding its sequences together, on its own state"


@pytest.fixture
def load(load):
    return lambda source, *limit, **options: load(source, *limit, backend="torch", **options)


@pytest.mark.parametrize(
    ("architecture", "way"),
    [
        *((name, PACKED) for name in ("llama", "qwen2", "qwen3", "gemma2", "gemma3_text")),
        ("gpt_oss", PACKED),
        ("rwkv", STATE),
        *((name, TOGETHER) for name in ("lfm2", "bloom", "qwen3_5_text")),
        ("mamba", f"{STATE}, token by token"),
        ("openai-gpt", "one sequence at a time, recomputing it at each step"),
    ],
)
def test_each_takes_its_path_and_equals_transformers_past_any_window(load, toy, architecture, way):
    runner = load(toy(architecture))
    assert runner.way == way
    assert_reads_like(runner, Reference(toy(architecture), attn_implementation="eager"))


def test_rwkv_steps_in_one_batch_equal_lone_runs(load, toy):
    runner, reference = load(toy("rwkv")), Reference(toy("rwkv"))
    histories = [[5, 6, 7], [40, 41, 42, 43], [90, 91]]
    runner.forward([Feed(index, 0, each[:-1], 0) for index, each in enumerate(histories)])
    steps = [Feed(index, len(each) - 1, each[-1:], 1) for index, each in enumerate(histories)]
    for row, history in zip(runner.forward(steps), histories, strict=True):
        assert row.logprob(9) == pytest.approx(reference.logprobs(history)[-1, 9], abs=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("architecture", "token_bytes"), [("qwen3", 512), ("mamba", 1)])
def test_half_precision_takes_the_same_path(load, toy, architecture, token_bytes, dtype):
    half, full = load(toy(architecture), dtype=dtype), load(toy(architecture))
    assert (half.way, half.capacity) == (full.way, replace(full.capacity, token_bytes=token_bytes))
    [rough], [exact] = (runner.forward([Feed(0, 0, [5, 6, 7], 1)]) for runner in (half, full))
    assert 0 < np.abs(rough.values - exact.values).max() < half.tolerance


def test_a_base_model_from_the_hub_chats_and_completes():
    reference, prompt = Reference(GPT2), "The harbour at dawn"
    with running({"models": {"m": {"source": GPT2}}}) as client:
        expected = reference.greedy(reference.tokenizer.encode(prompt), 12)
        assert client.text(prompt=prompt, temperature=0, max_tokens=12) == reference.decode(
            expected
        )
        assert client.reply(messages=user("Hi"), max_tokens=2)["usage"]["prompt_tokens"] == 7
        assert "1024" in client.error(prompt=" cat" * 1024)["message"]


def test_long_rotary_factors_follow_the_context_and_not_the_batch(load, tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    folder = save_checkpoint(
        *(tmp_path, byte_tokenizer(), "phi3"),
        pad_token_id=0,
        original_max_position_embeddings=40,
        rope_parameters={"rope_type": "longrope", **factors},
    )
    assert load(folder).capacity.context_length == 40
    assert_reads_like(load(folder, 256), Reference(folder))


CUSTOM_CODE = """
import pathlib
import torch
from transformers import PreTrainedConfig, PreTrainedModel

pathlib.Path({ran!r}).touch()

class Config(PreTrainedConfig):
    model_type = "summing"

class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(259, 259)
        self.post_init()

    def forward(self, input_ids, **_):
        return {{"logits": self.table(input_ids).cumsum(1)}}
"""


def test_custom_code_runs_only_when_it_is_trusted(load, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.setattr("sys.path", list(sys.path))
    folder, ran, table = tmp_path / "model", tmp_path / "ran", torch.randn(259, 259)
    byte_tokenizer().save_pretrained(folder)
    classes = {"AutoConfig": "summing.Config", "AutoModelForCausalLM": "summing.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "summing", "auto_map": classes}))
    (folder / "summing.py").write_text(CUSTOM_CODE.format(ran=str(ran)))
    save_file({"table.weight": table}, folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"options\.trust_remote_code: the checkpoint brings"):
        load(folder)
    assert not ran.exists()

    runner = load(folder, trust_remote_code=True)
    runner.forward([Feed(0, 0, [3, 4], 0)])
    [row] = runner.forward([Feed(0, 2, [5], 1)])
    assert np.allclose(row.values, table[3:6].sum(0), atol=1e-5)
    assert runner.capacity.embedding_width is None


def without_its_head(folder):
    AutoModel.from_pretrained(folder).save_pretrained(folder)
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no file named model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_text("x"), "SafetensorError"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: edit_json(folder / "config.json", model_type="novel"), "type `novel`"),
        (without_its_head, "lm_head.weight"),
        (lambda folder: save_checkpoint(folder, byte_tokenizer(), "bert"), "not a causal language"),
    ],
)
def test_a_checkpoint_that_cannot_be_served_gets_a_message(load, toy, tmp_path, spoil, message):
    folder = shutil.copytree(toy("qwen3"), tmp_path / "model")
    spoil(folder)
    with pytest.raises(StartupError, match=message):
        load(folder)


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "meta"])
def test_a_device_that_is_not_there_is_named(load, toy, device):
    with pytest.raises(StartupError, match=rf"options\.device: torch cannot use '{device}'"):
        load(toy(), device=device)


def test_closing_frees_the_weights(load, toy):
    runner = load(toy())
    weight = weakref.ref(runner._model.lm_head.weight)
    runner.close()
    gc.collect()
    assert weight() is None

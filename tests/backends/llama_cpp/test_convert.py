import json
import os
import shutil
import subprocess
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
import pytest

from gateway import Feed, StartupError
from gateway_common import hub
from gateway_llama_cpp.convert import store, weights
from gateway_llama_cpp.convert.checkpoint import Architecture
from gateway_llama_cpp.keys import TOKENIZER_JSON
from tests.support.checkpoints import edit_json, save_checkpoint
from tests.support.gguf_files import convert, finish
from tests.support.reference import Reference

IDS = np.random.default_rng(0).integers(3, 300, 48).tolist()
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def error_against_transformers(runner, folder):
    rows = runner.forward([Feed(0, 0, IDS, len(IDS))])
    ours = np.array([[row.logprob(token) for token in range(300)] for row in rows])
    return np.abs(ours - Reference(folder).logprobs(IDS)[:, :300])


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"tie_word_embeddings": True, "num_key_value_heads": 4},
        {"shard": "50KB", "vocab_size": 512},
        {"head_dim": 32, "attention_bias": True, "mlp_bias": True},
        {"rope_parameters": LLAMA3_ROPE},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0}},
        {"model_type": "mistral", "sliding_window": 48},
        {"model_type": "qwen2", "use_sliding_window": False, "layer_types": None},
        {"model_type": "qwen3"},
        {"model_type": "qwen3", "tie_word_embeddings": True},
        {"model_type": "smollm3", "num_hidden_layers": 5, "pad_token_id": 0},
    ],
    ids=str,
)
def test_a_converted_model_equals_transformers(load, tmp_path, sentencepiece, config):
    folder = save_checkpoint(tmp_path, sentencepiece, **config)
    runner = load(folder, quantization="f32")
    assert error_against_transformers(runner, folder).max() < 1e-3
    assert runner.capacity.context_length == config.get("sliding_window", 256)


def test_each_quantization_is_smaller_and_still_the_same_model(load, tmp_path, sentencepiece):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}
    folder = save_checkpoint(tmp_path, sentencepiece, **sizes)
    files = []
    for quantization, tolerance in {"f32": 1e-4, "f16": 0.005, "q8_0": 0.04, "q4": 0.25}.items():
        runner = load(folder, quantization=quantization)
        assert error_against_transformers(runner, folder).mean() < tolerance
        files.append(convert(folder, quantization=quantization))
    sizes = [file.stat().st_size for file in files]
    assert all(smaller < 0.75 * larger for larger, smaller in pairwise(sizes))
    assert convert(folder) == files[1]


def test_the_parameter_count_that_picks_the_default_is_right(tiny):
    counted = Reference(tiny).model.num_parameters()
    assert Architecture.read(tiny).parameters == pytest.approx(counted, rel=0.01)


def test_a_checkpoint_is_converted_once_and_again_when_it_changes(copy, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(weights, "tqdm", partial(weights.tqdm, delay=0))
    first = convert(copy)
    assert "Converting: 100%" in capsys.readouterr().err
    assert first.parent == Path(os.environ["XDG_CACHE_HOME"]) / "gateway/gguf-v1"
    assert convert(copy) == first
    assert not capsys.readouterr().err
    edit_json(copy / "config.json", max_position_embeddings=128)
    assert gguf.GGUFReader(convert(copy)).fields["llama.context_length"].contents() == 128


def test_a_conversion_that_fails_leaves_nothing(copy, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(weights, "_read", full_disk)
    with pytest.raises(StartupError, match="No space left"):
        convert(copy, quantization="q8_0")
    assert not [file for file in (tmp_path / "cache").rglob("*.*") if file.suffix != ".lock"]


def test_a_conversion_that_is_killed_is_not_taken_for_a_model(copy, load):
    code = (
        "import os, sys; from gateway_llama_cpp.convert import weights;"
        "weights._read = lambda *_: os._exit(9 + ('torch' in sys.modules));"
        "import gateway.cli; gateway.cli.main()"
    )
    killed = subprocess.run([sys.executable, "-c", code, "serve", str(copy), "--port", "0"])
    assert killed.returncode == 9
    assert error_against_transformers(load(copy), copy).mean() < 0.02
    assert not list(convert(copy).parent.glob("*.partial"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "'gpt2'"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "without rotary"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "'yarn'"),
    ],
)
def test_what_cannot_be_converted_gets_advice(copy, changes, cause):
    edit_json(copy / "config.json", **changes)
    with pytest.raises(StartupError, match=f"{cause}.*Serve a GGUF"):
        convert(copy)


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
)
def test_a_damaged_or_missing_file_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:100])
    with pytest.raises(StartupError, match=name):
        convert(copy)
    (copy / name).unlink()
    if name != "tokenizer_config.json":  # transformers does without that.
        with pytest.raises(StartupError, match=f"{name} is missing|no {name}"):
            convert(copy)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("config.json", {"num_hidden_layers": "many"}),
        ("config.json", {"rope_parameters": {"rope_type": "llama3"}}),
        ("tokenizer.json", {"decoder": {"type": "FromTheFuture"}}),
    ],
)
def test_an_odd_checkpoint_is_a_start_up_error(copy, name, changes):
    edit_json(copy / name, **changes)
    with pytest.raises(StartupError, match=str(copy)):
        convert(copy)


def test_a_snapshot_that_gains_a_file_is_converted_again(tiny, tmp_path, monkeypatch):
    snapshot = shutil.copytree(tiny, tmp_path / "commit", ignore=lambda *_: ["chat_template.jinja"])
    monkeypatch.setattr(hub, "fetch_file", lambda _, name, revision: snapshot / name)
    monkeypatch.setattr(hub, "list_files", lambda *_: ["model.safetensors"])
    monkeypatch.setattr(hub, "fetch_files", lambda *_, commit: None)
    monkeypatch.setattr(hub, "is_cached", lambda *_: True)
    assert "tokenizer.chat_template" not in gguf.GGUFReader(convert("someone/tiny")).fields
    shutil.copy(tiny / "chat_template.jinja", snapshot)
    assert "tokenizer.chat_template" in gguf.GGUFReader(convert("someone/tiny")).fields


def test_end_tokens_come_from_the_generation_config(copy, load):
    (copy / "generation_config.json").write_text('{"eos_token_id": [2, 7], "temperature": 0.1}')
    assert load(copy).tokenizer.end_tokens == {2, 7}


def test_a_kept_conversion_in_f16_gives_the_new_default_without_the_checkpoint(
    tmp_path, sentencepiece, load, monkeypatch
):
    folder = save_checkpoint(tmp_path / "m", sentencepiece, hidden_size=64, intermediate_size=64)
    assert load(folder)._model.path.name.endswith("-f16.gguf")
    monkeypatch.setattr(store, "SMALL_MODEL_PARAMETERS", 1)
    monkeypatch.setattr(weights, "write_gguf", None)
    runner = load(folder)
    assert runner._model.path.name.endswith("-q8_0.gguf")
    assert np.median(error_against_transformers(runner, folder)) < 0.1


def as_an_earlier_release_left(path, change):
    """`change` has the reader's keys and tensors, by name."""
    reader, writer = gguf.GGUFReader(path), gguf.GGUFWriter(path.with_suffix(".old"), "llama")
    keys = {name: it.contents() for name, it in reader.fields.items() if "GGUF." not in name}
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    change(keys, tensors)
    for name in keys.keys() - {"general.architecture"}:
        writer.add_key_value(name, keys[name], *reader.fields[name].types)
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    finish(writer, path.with_suffix(".old")).replace(path)
    path.with_suffix(".checked").unlink()
    return path.stat().st_ino


def without_a_marker(keys, tensors):
    definition = json.loads(keys[TOKENIZER_JSON])
    del definition["added_tokens"][-1]
    keys[TOKENIZER_JSON] = json.dumps(definition)


@pytest.mark.parametrize(
    ("change", "is_right"),
    [
        (lambda keys, _: keys.update({TOKENIZER_JSON: keys[TOKENIZER_JSON] + " "}), True),
        (without_a_marker, False),
        (lambda _, tensors: tensors.pop("output.weight"), False),
        (lambda keys, _: keys.update({"llama.rope.freq_base": 5.0}), False),
    ],
    ids=["right", "tokenizer", "head", "rope"],
)
def test_an_earlier_conversion_is_made_again_only_if_it_is_wrong(copy, change, is_right):
    right = (path := convert(copy)).read_bytes()
    old = as_an_earlier_release_left(path, change)
    with path.open():  # So that no new file gets its inode.
        assert (convert(copy).stat().st_ino == old) == is_right
    assert is_right or path.read_bytes() == right
    assert path.with_suffix(".checked").exists()

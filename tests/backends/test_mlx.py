"""The MLX backend on the real library, which runs on Linux too, against transformers."""

import json
import platform
import shutil

import mlx.core as mx
import pytest
from mlx_lm import convert
from mlx_lm import load as load_in_mlx
from mlx_lm.generate import generate_step
from safetensors.torch import load_file, save_file

from gateway import ModelSettings, StartupError
from gateway.testing import check
from gateway_mlx import gateway_backend
from tests.support.checkpoints import byte_tokenizer, edit_json, save_checkpoint
from tests.support.reference import Reference, assert_reads_like
from tests.support.schemas import record
from tests.support.server import BACKENDS, float32, running, user

SMALL = {"max_sequences": 4, "batch_tokens": 32, "cache_tokens": 256}


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5_text"])
def test_it_conforms_and_equals_transformers(toy, load, architecture):
    runner = load(toy(architecture), backend="mlx")
    assert runner.capacity.can_trim == (architecture == "llama")
    assert_reads_like(runner, Reference(toy(architecture)), takes_rows=False)
    report = check(source=str(toy(architecture)), backend="mlx", context_length=128, options=SMALL)
    assert report, report


def test_the_readmes_combined_request_gives_the_same_choices_on_every_engine(mini_folder):
    models = {name: float32(mini_folder, name) for name in BACKENDS}
    models["mlx"] = {"source": str(mini_folder), "backend": "mlx", "options": {"dtype": "float32"}}
    schema = record(city={"type": "string", "maxLength": 12})
    body = {"messages": user("Name a city in France, as JSON."), "guided_json": schema, "n": 2}
    body |= {
        "guidance_scale": 1.5,
        "negative_prompt": "Name a city, as JSON.",
        "bad_words": ["Paris"],
    }
    sampled = {"prompt": "Go", "seed": 1, "top_p": 0.9, "n": 3, "repetition_penalty": 1.3}
    with running({"models": models}) as client:
        for asked in body | {"dry_multiplier": 0.8, "use_beam_search": True}, sampled:
            first, *others = (client.texts(model=name, **asked) for name in models)
            assert others == [first, first]


def test_a_quantised_checkpoint_gives_mlx_lms_text_and_is_chosen_on_a_mac(
    toy, tmp_path, monkeypatch
):
    convert(str(toy()), str(folder := tmp_path / "q4"), quantize=True, q_group_size=32)
    steps = generate_step(mx.array([*b"Go"]), load_in_mlx(str(folder))[0], max_tokens=8)
    asked = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    fit = gateway_backend().fit
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert fit(ModelSettings(source=str(toy()))).rank == 0
    expected = [token for token, _ in steps]
    with running({"models": {"m": {"source": str(folder)}}}) as client:
        assert client.gateway.models[0].backend == "mlx"
        assert client.choice(prompt="Go", **asked)["token_ids"] == expected


def test_an_architecture_that_it_lacks_is_named(toy, load):
    with pytest.raises(StartupError, match="mlx-lm cannot load it: Model type bloom"):
        load(toy("bloom"), backend="mlx")


def test_an_architecture_that_only_mlx_lm_knows_loads(toy, load, tmp_path):
    folder = shutil.copytree(toy(), tmp_path / "m")
    # With these, MiniCPM's own scales are all 1.
    scales = {"scale_emb": 1, "dim_model_base": 64, "scale_depth": 2**0.5}
    edit_json(folder / "config.json", model_type="minicpm", **scales)
    assert_reads_like(load(folder, backend="mlx"), Reference(toy()), takes_rows=False)


def test_exaone_4_without_windows_loads(load, tmp_path):
    plain = {"sliding_window": None, "sliding_window_pattern": None, "head_dim": 16}
    plain["layer_types"] = ["full_attention"] * 2
    folder = save_checkpoint(tmp_path, byte_tokenizer(), "exaone4", **plain)
    assert_reads_like(load(folder, backend="mlx"), Reference(folder), takes_rows=False)


def test_a_nested_text_config_keeps_its_rotary_scaling(load, tmp_path):
    rope = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0}}
    rope["sliding_attention"] = {"rope_type": "default", "rope_theta": 70.0}
    flat = save_checkpoint(tmp_path / "a", byte_tokenizer(), "gemma3_text", rope_parameters=rope)
    nested = shutil.copytree(flat, tmp_path / "b")
    config = {"model_type": "gemma3", "text_config": json.loads((flat / "config.json").read_text())}
    (nested / "config.json").write_text(json.dumps(config))
    weights = load_file(flat / "model.safetensors")
    save_file({f"language_model.{k}": v for k, v in weights.items()}, nested / "model.safetensors")
    assert_reads_like(load(nested, backend="mlx"), Reference(flat), takes_rows=False)

"""Models' folders as they are found."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file

from gateway import StartupError
from gateway.testing.scripted import END
from tests.support.checkpoints import edit_json
from tests.support.engines import serving
from tests.support.gguf_files import convert, rewrite
from tests.support.server import BACKENDS, float32, user


@pytest.fixture
def folder(toy, tmp_path):
    return shutil.copytree(toy(), tmp_path / "toy")


def test_a_llama_with_only_pickled_weights_is_served(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with serving({"source": str(folder)}) as client:
        client.reply(prompt="Go")
        assert client.gateway.models[0].backend == "torch"


@pytest.mark.parametrize(
    ("config", "package"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "awq"}, "gptqmodel"),
    ],
)
def test_a_quantised_checkpoint_says_what_to_install(folder, config, package):
    edit_json(folder / "config.json", quantization_config=config)
    with (
        pytest.raises(StartupError, match=f"pip install.*{package}"),
        serving({"source": str(folder)}),
    ):
        pass


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_chat_ends_with_the_templates_turn_whatever_the_settings_say(folder, backend):
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=256)
    edit_json(folder / "tokenizer_config.json", eos_token="<s>")
    with serving(float32(folder, backend)) as client:
        assert client.gateway.models[0].tokenizer.end_tokens == {256}
        ending = {"logit_bias": {END: 100}, "max_tokens": 3}
        bodies = [{"messages": user("Go")}, {"messages": user("Go"), "ignore_eos": True}]
        reasons = [
            client.choice(**it, **ending)["finish_reason"] for it in (*bodies, {"prompt": "Go"})
        ]
        assert reasons == ["stop", "length", "length"]


@pytest.mark.parametrize("kind", [*BACKENDS, "gguf"])
def test_the_publishers_sampling_applies_beneath_the_defaults_if_it_is_asked_for(
    folder, kind, caplog
):
    def recommend(writer):
        writer.add_sampling_temp(0.5)
        writer.add_sampling_top_k(3)
        writer.add_sampling_top_p(0.1)

    caplog.set_level(logging.INFO, "gateway")
    own = {"do_sample": True, "temperature": 0.5, "top_k": 3, "top_p": 0.1}
    (folder / "generation_config.json").write_text(json.dumps(own))
    model = float32(folder, kind)
    if kind == "gguf":
        model = {"source": str(rewrite(convert(folder), folder / "a.gguf", recommend))}
    ask = {"prompt": "Go", "seed": 1, "ignore_eos": True}
    with serving(model) as client:
        expected = [client.text(**ask, top_k=3, temperature=each) for each in (0.5, 2)]
        assert client.text(**ask) not in expected
    assert (
        "recommends temperature: 0.5, top_p: 0.1, top_k: 3. `model_defaults: true`" in caplog.text
    )
    with serving(model | {"model_defaults": True, "defaults": {"top_p": 1}}) as client:
        assert [client.text(**ask), client.text(**ask, temperature=2)] == expected

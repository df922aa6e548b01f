"""Models' folders as they are found."""

import json
import logging
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from gateway import StartupError
from gateway.testing.scripted import END
from gateway_torch import hub_kernels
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


@pytest.mark.parametrize("kind", ["yarn", "linear"])
def test_a_scaling_that_is_added_to_a_config_allows_its_longer_context(folder, kind):
    rope = {"rope_type": kind, "factor": 4.0}
    rope |= {"original_max_position_embeddings": 1024} if kind == "yarn" else {}
    edit_json(folder / "config.json", rope_scaling=rope)
    with serving({"source": str(folder), "context_length": 4096}) as client:
        assert client.gateway.models[0].backend == ("torch" if kind == "yarn" else "llama_cpp")
        assert client.reply(prompt="a" * 1100, max_tokens=1)["usage"]["prompt_tokens"] == 1100
    too_long = {"source": str(folder), "context_length": 4097}
    with pytest.raises(StartupError, match="at most 4096"), serving(too_long):
        pass


def test_what_a_gguf_says_of_itself_comes_before_its_name(folder, tmp_path):
    def name_the_gap(writer):
        for key, letter in zip(("pre", "suf", "mid"), b"PSM", strict=True):
            writer.add_uint32(f"tokenizer.ggml.fim_{key}_token_id", letter)

    (ggufs := tmp_path / "ggufs").mkdir()
    rewrite(convert(folder), ggufs / "toy-imatrix-Q8_0.gguf", name_the_gap)
    rewrite(convert(folder), ggufs / "poet-Q4_K_M.gguf", lambda writer: writer.add_type("adapter"))
    with serving({"source": str(ggufs)}) as client:
        choice = client.choice(prompt="a", suffix="b", max_tokens=1, return_token_ids=True)
    assert bytes(choice["prompt_token_ids"]) == b"PaSbM"


def test_no_kernel_comes_from_the_hub_unless_remote_code_is_trusted(folder, load, monkeypatch):
    def fetch(name, **_):
        fetched.append(name)
        raise FileNotFoundError

    def fetching(model):
        transformers.integrations.hub_kernels.get_kernel("someone/kernel")

    fetched = []
    monkeypatch.setattr(hub_kernels, "_fetch", fetch)
    edit_json(folder / "config.json", attn_implementation="someone/attention")
    assert not load(folder, backend="torch")._model.use_kernels
    edit_json(folder / "config.json", attn_implementation=None)
    monkeypatch.setattr(transformers.LlamaForCausalLM, "post_init", fetching)
    with pytest.raises(StartupError, match=r"trust_remote_code: .* someone/kernel"):
        load(folder, backend="torch")
    assert not fetched
    with pytest.raises(StartupError):
        load(folder, backend="torch", trust_remote_code=True)
    assert fetched == ["someone/kernel"]

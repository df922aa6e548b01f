"""LoRA adapters that PEFT has saved, against the weights that it merges from them."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from gateway import ModelSettings, StartupError
from gateway.testing import check
from gateway_common.adapters import read_peft
from gateway_llama_cpp import adapters as gguf_adapters
from tests.support.checkpoints import byte_tokenizer, edit_json, save_checkpoint
from tests.support.engines import standing_in
from tests.support.gguf_files import finish
from tests.support.reference import Reference
from tests.support.server import BACKENDS, error_in, float32, running

ENGINES = [*BACKENDS, "tensorrt_llm"]
KINDS = {
    "all": {"target_modules": "all-linear", "r": 4, "lora_alpha": 6},
    "some": {"target_modules": ["q_proj", "k_proj"], "r": 2, "use_rslora": True},
    "uneven": {
        "target_modules": ["v_proj", "up_proj"],
        "rank_pattern": {"v_proj": 3},
        "alpha_pattern": {"1.mlp.up_proj": 30},
    },
}
PROMPT = "The lamp is on, and the door is open. One, two"


def train(base, folder, **config):
    """Saves an adapter with random weights, and returns the model that has it merged in."""
    torch.manual_seed(len(folder.name))
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **config))
    model.save_pretrained(folder)
    return model.merge_and_unload().requires_grad_(False)


@pytest.fixture(scope="module")
def trained(toy, tmp_path_factory):
    """Each adapter's folder, and a reference for it and for the base."""
    folders = {name: tmp_path_factory.mktemp(name) for name in KINDS}
    references = {name: Reference(toy()) for name in ("base", *KINDS)}
    for name, config in KINDS.items():
        references[name].model = train(toy(), folders[name], **config)
    return {name: str(folder) for name, folder in folders.items()}, references


def settings(toy, backend, adapters):
    return float32(toy(), backend) | {"adapters": adapters}


@pytest.mark.parametrize("backend", ENGINES)
def test_requests_for_different_adapters_run_together_and_equal_the_merged_weights(
    toy, trained, backend
):
    folders, references = trained
    names = ["base", *(it for it in KINDS if backend != "tensorrt_llm" or it != "uneven")]
    model = settings(toy, backend, {name: folders[name] for name in names[1:]})
    body = {
        "prompt": PROMPT,
        "temperature": 0,
        "max_tokens": 12,
        "return_token_ids": True,
        "ignore_eos": True,
    }
    with (
        standing_in(),
        running({"models": {"base": model}}) as client,
        ThreadPoolExecutor() as pool,
    ):
        assert [each.id for each in client.sdk.models.list()] == names
        first = [client.reply(model=name, **body) for name in names]
        mixed = list(pool.map(lambda name: client.reply(model=name, **body), names * 2))
        scored = client.choice(model="some", prompt=PROMPT, echo=True, logprobs=0, max_tokens=0)
    ids = list(PROMPT.encode())
    expected = [references[name].greedy(ids, 12, eos_token_id=None) for name in names]
    assert len(set(map(tuple, expected))) == len(names)
    assert [it["choices"][0]["token_ids"] for it in first + mixed] == expected * 3
    assert [it["model"] for it in first] == names
    assert {it["usage"]["prompt_tokens_details"]["cached_tokens"] for it in first} == {0}
    assert scored["logprobs"]["token_logprobs"][1:] == pytest.approx(
        references["some"].scores(ids), abs=1e-3
    )


@pytest.mark.parametrize("backend", ENGINES)
def test_the_conformance_suite_covers_adapters(toy, trained, backend):
    with standing_in():
        report = check(
            **settings(toy, backend, {name: trained[0][name] for name in ("all", "some")})
        )
    assert report, report
    assert {it.outcome for it in report.results if "adapter" in it.name} == {"pass"}


def test_a_gguf_adapter_and_a_keys_right_to_it_on_an_isolated_model(toy, trained, load, tmp_path):
    folders, references = trained
    layers = read_peft(Path(folders["all"]), ModelSettings(source=str(toy())))
    gguf_adapters._write(layers, load(toy(), quantization="f32")._model, tmp_path / "a.gguf")
    adapters = {"mine": str(tmp_path / "a.gguf"), "other": folders["some"]}
    config = {"models": {"base": settings(toy, "llama_cpp", adapters) | {"isolate": True}}}
    with running(config | {"server": {"api_keys": [{"key": "a", "models": ["mine"]}]}}) as client:
        listed = client.with_key("a").http.get("/v1/models").json()["data"]
        assert [it["id"] for it in listed] == ["mine"]
        for name in "mine", "default":
            choice = client.choice(
                model=name, prompt="Go", temperature=0, max_tokens=4, return_token_ids=True
            )
            assert choice["token_ids"] == references["all"].greedy([*b"Go"], 4)
        for name in "base", "other":
            error_in(client.post({"model": name, "prompt": "Go"}), 403)
        for field in "contrast_model", "draft_model":
            error_in(client.post({"model": "mine", "prompt": "Go", field: "base"}), 403)


@pytest.mark.parametrize("backend", ENGINES)
def test_an_adapter_for_another_base_stops_start_up(toy, tmp_path, backend):
    other = save_checkpoint(tmp_path / "other", byte_tokenizer(), hidden_size=32)
    train(other, tmp_path / "a", **KINDS["all"])
    with (
        standing_in(),
        pytest.raises(StartupError, match=r"models\.m\.adapters\.a: .*(another|wrong) base"),
        running({"models": {"m": settings(toy, backend, {"a": str(tmp_path / "a")})}}),
    ):
        pass


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"peft_type": "IA3"}, "only LORA"),
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"lora_alpha": None}, "damaged"),
        ({"base_model_name_or_path": "maker/Tiny-1B"}, "trained on maker/Tiny-1B,"),
    ],
)
def test_an_adapter_that_cannot_be_applied_says_why(trained, tmp_path, change, words):
    folder, base = (
        shutil.copytree(trained[0]["all"], tmp_path / "a"),
        ModelSettings(source="maker/Tiny-1B-Instruct-GGUF:Q8_0"),
    )
    edit_json(
        folder / "adapter_config.json", base_model_name_or_path="copier/tiny-1b-instruct-bnb-4bit"
    )
    assert read_peft(folder, base)
    edit_json(folder / "adapter_config.json", **change)
    with pytest.raises(StartupError, match=words):
        read_peft(folder, base)


def test_a_backend_with_no_adapters_or_a_name_that_is_taken_stops_start_up(serve):
    with pytest.raises(StartupError, match="applies no adapter"):
        serve(model={"adapters": {"a": "b"}})
    with pytest.raises(StartupError, match="has this name already"):
        serve(model={"adapters": {"fake": "b"}})


def test_an_adapter_that_was_saved_with_its_name_in_each_key_is_read(toy, trained, tmp_path):
    original, base = Path(trained[0]["all"]), ModelSettings(source=str(toy()))
    file = shutil.copytree(original, tmp_path / "a") / "adapter_model.safetensors"
    named = {
        key.replace(".weight", ".default.weight"): it
        for key, it in load_file(original / file.name).items()
    }
    save_file(named, file)
    assert repr(read_peft(file.parent, base)) == repr(read_peft(original, base))


def control_vector(path, direction, layer=1):
    writer = gguf.GGUFWriter(path, "controlvector")
    writer.add_tensor(f"direction.{layer}", direction.numpy())
    return finish(writer, path)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_control_vector_is_added_to_its_layer_with_its_scale(backend, tmp_path):
    base = save_checkpoint(tmp_path / "base", byte_tokenizer(), num_hidden_layers=3)
    file = control_vector(tmp_path / "a.gguf", direction := 3 * torch.randn(64))
    model = float32(base, backend) | {"adapters": {"more": str(file), "less": f"{file}:-0.5"}}
    asked, replies = {"temperature": 0, "max_tokens": 8}, set()
    with running({"models": {"base": model}}) as client:
        for name, scale in {"more": 1, "base": 0, "less": -0.5}.items():
            reference, shift = Reference(base), scale * direction
            reference.model.model.layers[1].register_forward_hook(lambda *it, by=shift: it[2] + by)
            ids = client.choice(model=name, prompt="Go", return_token_ids=True, **asked)[
                "token_ids"
            ]
            assert ids == reference.greedy([*b"Go"], 8)
            replies.add(tuple(ids))
    assert len(replies) == 3
    wide, deep = (
        control_vector(tmp_path / "b.gguf", torch.ones(9)),
        control_vector(tmp_path / "c.gguf", direction, 3),
    )
    for source, words in (wide, "another base"), (deep, "another base"), (f"{file}:x", "no number"):
        config = {"models": {"m": model | {"adapters": {"a": str(source)}}}}
        with pytest.raises(StartupError, match=rf"adapters\.a: .*{words}"), running(config):
            pass


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_adapter_for_the_output_layer_comes_with_a_copy_of_it(toy, tmp_path, backend):
    reference = Reference(toy())
    reference.model = train(toy(), tmp_path, target_modules=["lm_head", "q_proj"])
    with running({"models": {"m": settings(toy, backend, {"own": str(tmp_path)})}}) as client:
        asked = {"model": "own", "prompt": PROMPT, "echo": True, "logprobs": 0, "max_tokens": 0}
        found = client.choice(**asked)["logprobs"]["token_logprobs"][1:]
    ids = [*PROMPT.encode()]
    assert found == pytest.approx(reference.logprobs(ids)[range(len(found)), ids[1:]], abs=0.01)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    tensors["base_model.model.lm_head.base_layer.weight"] *= 2
    save_file(tensors, file)
    config = {"models": {"m": settings(toy, backend, {"own": str(tmp_path)})}}
    with pytest.raises(StartupError, match="copy of the output layer"), running(config):
        pass

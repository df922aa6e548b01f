"""The models that are on the machine already: Ollama's, LM Studio's, the hub's and a folder's."""

import json
import logging
import shutil
from contextlib import closing

import gguf
import ollama
import pytest
from huggingface_hub import constants

from gateway import Chat, ModelSettings, StartupError
from gateway.cli import main, parse_arguments
from gateway.core import Core
from gateway.settings.sources import Sources
from gateway.text.template import ChatTemplate
from gateway_common.adapters import read_peft
from gateway_llama_cpp import adapters
from gateway_ollama.go_templates import as_jinja
from tests.backends.test_adapters import train
from tests.support.checkpoints import byte_tokenizer, save_checkpoint
from tests.support.gguf_files import convert, rewrite
from tests.support.hub import mock_hub
from tests.support.ollama_store import create
from tests.support.process import gateway_process
from tests.support.reference import Reference
from tests.support.server import Client, running, user

ALL = {"models": {"all": {"source": "*"}}}
INST = "[INST] {{ if .System }}<<{{ .System }}>> {{ end }}{{ .Prompt }} [/INST] {{ .Response }}</s>"


@pytest.fixture
def file(toy):
    return convert(toy(), quantization="f32")


@pytest.fixture
def store(file, tmp_path, monkeypatch):
    """Ollama's, on a machine that has no other model."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("gateway_local_models.lm_studio.HOMES", [".lmstudio"])
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "ollama"


def put(file, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(file, path)


def offered(*arguments):
    gateway = Core(Sources(vars(parse_arguments(["serve", *map(str, arguments)]))).settings())
    return gateway.settings.models


def listed(client):
    return {it["id"]: it["abilities"] for it in client.http.get("/v1/models").json()["data"]}


def contents(folder):
    return {it: (it.stat().st_size, it.stat().st_mtime_ns) for it in folder.rglob("*")}


def test_every_store_is_offered_by_its_own_names_and_only_read(
    store, file, toy, tmp_path, capsys, caplog
):
    embedder = rewrite(
        file, tmp_path / "e.gguf", lambda it: it.add_pooling_type(gguf.PoolingType.MEAN)
    )
    create(store, "tiny/latest", model=file)
    create(store, "someone/eyes/2b", model=file, projector="an encoder")
    create(store, "hf.co/maker/Vectors-GGUF/Q8_0", model=embedder)
    create(store, "remote/cloud")
    create(store, "broken/latest", model=file).write_text("{")
    create(store, "hot/latest", model=file, params={"temperature": 9})
    (studio := tmp_path / ".lmstudio").mkdir()
    (studio / "settings.json").write_text(json.dumps({"downloadsFolder": str(tmp_path / "moved")}))
    for name in (
        "One-GGUF/One-Q4_K_M",
        "Two-GGUF/Two-Q4_K_M",
        "Two-GGUF/Two-Q8_0",
        "One-GGUF/mmproj-F16",
    ):
        put(file, tmp_path / "moved" / "maker" / f"{name}.gguf")
    for repository in ("plain", "ggufs", "unfinished", "pictures", "odd"):
        folder = tmp_path / "hub" / f"models--maker--{repository}"
        (folder / "refs").mkdir(parents=True)
        (folder / "refs/main").write_text("a" * 40)
        snapshot = folder / "snapshots" / ("a" * 40)
        if repository == "ggufs":
            put(file, snapshot / "m-Q4_K_M.gguf")
            continue
        shutil.copytree(toy(), snapshot)
        if repository == "unfinished":
            (snapshot / "model.safetensors").rename(snapshot / "model-00001-of-00002.safetensors")
        elif repository == "odd":
            (snapshot / "config.json").write_text('{"architectures": [null]}')
        elif repository == "pictures":
            (snapshot / "config.json").write_text(
                '{"architectures": ["ResNetForImageClassification"]}'
            )
    own = convert(toy(), quantization="f16").stem
    before = contents(store) | contents(tmp_path / "moved")

    with running(ALL) as client:
        assert listed(client) == {
            "tiny:latest": ["chat"],
            "someone/eyes:2b": ["chat", "see"],
            "hf.co/maker/Vectors-GGUF:Q8_0": ["embed"],
            "one": ["chat", "see"],
            **{name: ["chat"] for name in ("two@q4_k_m", "two@q8_0", "maker/plain", own)},
            "maker/ggufs:Q4_K_M": ["chat"],
            "maker/odd": None,
        }
        with ollama.Client(client.url) as sdk:
            assert sdk.show("someone/eyes:2b").capabilities == ["completion", "tools", "vision"]
            assert sdk.show("hf.co/maker/Vectors-GGUF:Q8_0").capabilities == ["embedding"]
            assert {it.state for it in client.gateway.models} == {"unloaded"}
            assert len(sdk.embed("hf.co/maker/Vectors-GGUF:Q8_0", "a").embeddings[0]) == 64
        body = {"prompt": "One, two", "temperature": 0, "max_tokens": 4}
        names = ("tiny", "two", "hf.co/maker/ggufs", "maker/Two-GGUF/Two-Q8_0.gguf")
        assert len({client.text(model=name, **body) for name in names}) == 1
        assert (
            "Did you mean 'tiny:latest'?"
            in client.error(404, model="tny:latest", **body)["message"]
        )
    for name, cause in {
        "remote:cloud": "no GGUF",
        "broken:latest": "damaged",
        "hot:latest": "temperature",
    }.items():
        assert [it for it in caplog.messages if f"{name} is not offered" in it and cause in it]

    assert main(["models"]) == 0
    rows = [" ".join(line.split()[2:]) for line in capsys.readouterr().out.splitlines()]
    assert {
        "Ollama tiny:latest (chat)",
        "LM Studio one (chat, see)",
        "downloaded maker/pictures",
    } < {*rows}
    assert main(["rm", "--yes", "maker/plain", "tiny:latest"]) == main(["rm", "--yes", "one"]) == 2
    assert "tiny:latest is Ollama's" in capsys.readouterr().err
    assert "maker/plain" in offered("--all")
    assert contents(store) | contents(tmp_path / "moved") == before


def test_a_modelfile_applies_and_what_does_not_is_named(store, file, toy, load, tmp_path, caplog):
    reference = Reference(toy())
    reference.model = train(toy(), peft := tmp_path / "peft", target_modules="all-linear", r=4)
    layers = read_peft(peft, ModelSettings(source=str(toy())))
    adapters._write(layers, load(file)._model, lora := tmp_path / "lora")
    params = {"temperature": 0, "num_predict": 6, "num_ctx": 99_999, "num_keep": 2, "seed": -1}
    parts = {
        "system": "Be {{ brief }}.",
        "params": params,
        "messages": user("Hi"),
        "template": INST,
    }
    create(store, "mario/latest", model=file, adapter=lora, **parts)
    with running({"models": {"m": {"source": "Mario"}}}) as client:
        assert client.gateway.models[0].context_length == 1024
        for given in ([], [{"role": "system", "content": "Be long."}]):
            reply = client.reply(
                messages=[*given, *user("Go")], return_token_ids=True, ignore_eos=True
            )
            system = given or [{"role": "system", "content": parts["system"]}]
            ids = reference.chat_ids([*system, *user("Go")])
            assert reply["choices"][0]["token_ids"] == reference.greedy(ids, 6)
            assert reply["choices"][0]["token_ids"] != Reference(toy()).greedy(ids, 6)
    assert "not applied: PARAMETER num_keep, MESSAGE." in caplog.text
    assert "Ollama's template for it is not applied" in caplog.text
    own = offered("mario", "--context", "64", "--set", "model.defaults.temperature=1")["mario"]
    assert (own.context_length, own.defaults["temperature"], own.defaults["max_tokens"]) == (
        64,
        1,
        6,
    )


def test_a_file_without_a_template_takes_its_modelfiles_or_refuses_chats(store, file, tmp_path):
    (bare := tmp_path / "bare").write_bytes(
        file.read_bytes().replace(b"chat_template", b"chat_temp_ate")
    )
    create(store, "old/latest", model=bare, template=INST)
    create(store, "odd/latest", model=bare, template="{{ range .Messages }}{{ .Content }}{{ end }}")
    with running(ALL) as client:
        reply = client.reply(
            model="old", messages=user("{{ a }}"), max_tokens=1, return_token_ids=True
        )
        assert bytes(reply["prompt_token_ids"]) == b"[INST] {{ a }} [/INST] "
        assert "chat_template" in client.error(model="odd", messages=user("Go"))["message"]
        assert client.reply(model="odd", prompt="Go", max_tokens=1)


# The prompts are those that Ollama 0.24 renders.
@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (INST, "[INST] <<s>> a [/INST] b</s>[INST] c\n\nd [/INST] "),
        (
            '{{- if .System }} S"{{ .System -}} \n{{ else }}{%é{{ end }}\n {{- .Prompt }} CUT\\',
            ' S"sa CUT\\b{%éc\n\nd CUT\\',
        ),
    ],
)
def test_a_go_template_gives_ollamas_prompt(template, prompt):
    roles = ("system", "user", "assistant", "user", "user")
    chat = Chat(
        tuple({"role": role, "content": it} for role, it in zip(roles, "sabcd", strict=True))
    )
    assert ChatTemplate(as_jinja(template), {}).render(chat) == prompt


def test_a_folder_is_one_model_or_offers_several(store, file, toy, tmp_path):
    for name in (
        "one/m-Q4_K_M",
        "one/Q8_0/m-Q8_0",
        "one/m-fp16",
        "many/a",
        "many/x/b",
        "many/y/b",
        "many/.hidden/c",
    ):
        put(file, tmp_path / f"{name}.gguf")
    shutil.copytree(toy(), tmp_path / "many" / "mine")
    (tmp_path / "many" / "loop").symlink_to(tmp_path / "many")
    assert list(offered(tmp_path / "one")) == ["one"]
    assert list(offered(tmp_path / "many" / "mine")) == ["mine"]
    models = offered(tmp_path / "many", "--context", "4096", "--threads", "1")
    assert list(models) == ["a", "mine", "x/b", "y/b"]
    assert {(it.lazy, it.context_length, it.options["threads"]) for it in models.values()} == {
        (True, 1024, "1")
    }
    with pytest.raises(StartupError, match="Did you mean 'threads'"):
        offered(tmp_path / "many", "--set", "model.options.thread=1")
    (tmp_path / "many" / "a-base.gguf").write_bytes(
        file.read_bytes().replace(b"chat_template", b"chat_temp_ate")
    )
    (tmp_path / "many" / "x" / "b.gguf").rename(tmp_path / "many" / "x" / "z.gguf")
    assert list(offered(tmp_path / "many")) == ["a", "b", "mine", "z", "a-base"]
    create(store, "a/latest", model=file)
    assert list(offered(store)) == ["a:latest"]
    assert list(offered(tmp_path / "many" / "a.gguf", "--all")) == ["a", "a:latest"]


@pytest.mark.parametrize(
    ("wrong", "right"), [("smolm2:135m", "smollm2:135m"), ("./modle.gguf", "model.gguf")]
)
def test_a_wrong_name_suggests_the_nearest(
    store, file, tmp_path, monkeypatch, capsys, wrong, right
):
    create(store, "smollm2/135m", model=file)
    monkeypatch.chdir(put(file, tmp_path / "model.gguf").parent)
    assert main(["pull", wrong]) == 2
    assert capsys.readouterr().err.endswith(f"Did you mean '{right}'?\n")


def test_models_come_change_and_go_without_a_restart(store, file, caplog):
    caplog.set_level(logging.INFO)
    keys = ["any", {"key": "one", "models": ["new:latest"]}]
    with running(ALL | {"server": {"api_keys": keys}}) as client:
        assert listed(client.with_key("any")) == {}
        assert "This server has: none" in client.error(404, model="default", prompt="Go")["message"]

        def length():
            return client.reply(model="new", prompt="Go", ignore_eos=True)["usage"][
                "completion_tokens"
            ]

        manifest = create(store, "new/latest", model=file, params={"num_predict": 2})
        create(store, "other/latest", model=file)
        assert length() == 2
        create(store, "new/latest", model=file, params={"num_predict": 3})
        assert list(listed(client.with_key("one"))) == ["new:latest"]
        assert length() == 3
        assert caplog.text.count("Loading new:latest") == 1
        manifest.unlink()
        assert list(listed(client.with_key("any"))) == ["other:latest"]
        client.error(404, model="new", prompt="Go")


def test_a_served_folder_shrinks_grows_and_has_a_file_replaced(store, file, toy, tmp_path):
    folder, other = tmp_path / "models", convert(toy("qwen3"), quantization="f32")
    for name in "ab":
        put(file, folder / f"{name}.gguf")
    with running({"models": {"models": {"source": str(folder)}}}) as client:
        body = {"prompt": "One, two", "temperature": 0, "max_tokens": 8}
        before = client.text(model="a", **body)
        (folder / "b.gguf").unlink()
        assert list(listed(client)) == ["a"]
        put(other, folder / "c.gguf")
        assert client.text(model="c", **body) != before
        put(other, tmp_path / "new").replace(folder / "a.gguf")
        assert list(listed(client)) == ["a", "c"]
        assert client.text(model="a", **body) == client.text(model="c", **body)


def test_a_checkpoint_is_served_as_it_was_converted_unless_a_backend_is_named(store, toy, tmp_path):
    folder = tmp_path / "hub" / "models--maker--plain"
    shutil.copytree(toy(), folder / "snapshots" / ("a" * 40))
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("a" * 40)
    for suffix in ("gguf", "checked"):
        put(toy() / "config.json", tmp_path / f"cache/gateway/gguf-v1/plain-{'0' * 12}-q4.{suffix}")
    assert {name: it.options for name, it in offered("--all").items()} == {
        "maker/plain": {"quantization": "q4"}
    }
    assert offered("--all", "--backend", "torch")["maker/plain"].options == {}


def test_an_admin_pulls_from_the_hub_with_progress(store, file, toy, tmp_path):
    on_torch = save_checkpoint(tmp_path / "gemma", byte_tokenizer(), "gemma2")
    repositories = {
        "ggufs": {"m-Q4_K_M.gguf": file.read_bytes(), "m-F16.gguf": b""},
        **{
            name: {it.name: it.read_bytes() for it in folder.iterdir()}
            for name, folder in {"plain": toy(), "gemma": on_torch}.items()
        },
    }
    keys = json.dumps(["user", {"key": "admin", "admin": True}])
    with (
        mock_hub(repositories, tmp_path / "hub", claims={"m-F16.gguf": 10**15}) as env,
        gateway_process("--all", env=env | {"GATEWAY_SERVER__API_KEYS": keys}) as process,
        closing(Client(process.url)) as client,
        ollama.Client(process.url, headers={"authorization": "Bearer admin"}) as sdk,
    ):
        error = client.with_key("user").http.post("/api/pull", json={"model": "someone/plain"})
        assert (error.status_code, listed(client)) == (403, {})
        for name, weights in {
            "hf.co/someone/ggufs": file,
            "someone/plain": toy() / "model.safetensors",
            "someone/gemma": on_torch / "model.safetensors",
        }.items():
            *steps, last = sdk.pull(name, stream=True)
            assert (steps[-1].completed, steps[-1].total) == (weights.stat().st_size,) * 2
            assert last.status == "success"
            assert client.reply(model=name, prompt="Go", max_tokens=1)
        assert process.log.read_text().count("Loading someone/plain") == 1
        assert set(listed(client)) == {"someone/ggufs:Q4_K_M", "someone/plain", "someone/gemma"}
        for name, cause in {
            "someone/ggufs:F16": "needs 1000000.0 GB of memory.*With someone/ggufs:Q4_K_M",
            "someone/absent": "does not offer it",
            str(file): "Only a hub id",
            "http://127.0.0.1:1/v1": "Only a hub id",
            "llama3:8b": "Only a hub id",
        }.items():
            with pytest.raises(ollama.ResponseError, match=cause):
                list(sdk.pull(name, stream=True))


def test_without_all_nothing_is_pulled(serve):
    response = serve().http.post("/api/pull", json={"model": "someone/plain"})
    assert (response.status_code, "--all" in response.json()["error"]) == (400, True)

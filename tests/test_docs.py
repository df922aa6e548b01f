"""The docs' examples run, and their tables name what the code has."""

import inspect
import re
from functools import partial
from pathlib import Path
from types import ModuleType

import pytest

import gateway_llama_cpp
import gateway_torch
from gateway import Gateway, ModelSettings, hookimpl, hookspecs
from gateway.api.chat import ChatRequest
from gateway.api.completions import CompletionRequest
from gateway.settings.schema import ServerSettings
from gateway.settings.sources import Sources
from gateway.testing import check
from gateway.testing.scripted import ScriptedRunner, saying
from tests.support.checkpoints import save_checkpoint
from tests.support.reference import SMOL
from tests.support.server import running, user

ROOT = Path(__file__).parents[1]


def page(name):
    return (ROOT / name).read_text()


def examples(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def test_the_readmes_client_gets_an_answer(serve, capsys):
    client = serve(ScriptedRunner(saying("Far away.")))
    [code] = examples("README.md", "python")
    exec(code.replace("http://127.0.0.1:8000", client.url), {})
    assert capsys.readouterr().out == "Far away.\n"


def test_the_example_plugin_and_search_work_together(serve):
    names = {"__name__": "no_digits"}
    for code in examples("docs/plugins.md", "python"):
        exec(code, names)

    class Searching:
        @hookimpl
        def gateway_search(self, generation):
            return names["Greedy"](generation.sampling.n)

    extra = {"no_digits": names["NoDigits"], "greedy": Searching}
    client = serve(
        ScriptedRunner(saying("a12")), extra=extra, plugins={"no_digits": {"digits": "2"}}
    )
    assert client.texts(prompt="Go: ", n=2) == ["a12"] * 2
    assert re.fullmatch("a1[a-z]", client.text(prompt="Go: ", ban_digits=True, max_tokens=3))


def test_the_example_file_is_valid(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "secret")
    (tmp_path / "a.yaml").write_text(*examples("docs/configuration.md", "yaml"))
    assert Gateway(Sources({"config": str(tmp_path / "a.yaml")}).settings()).settings.models["smol"]


def test_the_example_backend_passes_the_suite_and_equals_transformers(tmp_path, reference):
    backend, test = examples("docs/writing-a-backend.md", "python")
    module = ModuleType("numpy_llama")
    exec(backend, vars(module))
    plugins = {"numpy_llama": module}
    folder = save_checkpoint(tmp_path, reference.tokenizer, tie_word_embeddings=True)
    names = {}
    exec(test.replace(SMOL, str(folder)), names)
    names["check"] = partial(check, plugins=plugins)
    names["test_conformance"]()

    model = {"source": SMOL, "backend": "numpy_llama"}
    with running({"models": {"m": model}}, plugins) as client:
        text = client.text(messages=user("Hi"), temperature=0, max_tokens=6)
    assert text == reference.decode(reference.greedy(reference.chat_ids(user("Hi")), 6))


@pytest.mark.parametrize(
    ("model", "where"),
    [
        (ServerSettings, "configuration"),
        (ModelSettings, "configuration"),
        (gateway_llama_cpp.Options, "backends"),
        (gateway_torch.Options, "backends"),
    ],
)
def test_every_setting_is_documented(model, where):
    for name in model.model_fields:
        assert f"| `{name}` |" in page(f"docs/{where}.md")
        assert f" {name}:" in page("config/full.yaml")


def test_every_field_is_documented():
    for name in ChatRequest.model_fields | CompletionRequest.model_fields:
        assert re.search(rf"`{name}[`.]", page("docs/api.md")), name


def test_every_hook_is_documented_with_its_arguments():
    hooks = [hook for name, hook in vars(hookspecs).items() if name.startswith("gateway_")]
    expected = {
        f"{hook.__name__}({', '.join(inspect.signature(hook).parameters)})" for hook in hooks
    }
    assert (
        set(re.findall(r"^\| `(gateway_.*?)`", page("docs/plugins.md"), re.MULTILINE)) == expected
    )

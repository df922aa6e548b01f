"""The docs' examples run, and their tables name what the code has."""

import inspect
import re
from pathlib import Path

import pytest

from gateway import Gateway, ModelSettings, hookimpl, hookspecs
from gateway.api.chat import ChatRequest
from gateway.api.completions import CompletionRequest
from gateway.settings.schema import ServerSettings
from gateway.settings.sources import Sources
from gateway.testing.scripted import ScriptedRunner, saying
from gateway_llama_cpp.options import Options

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


@pytest.mark.parametrize("model", [ServerSettings, ModelSettings, Options])
def test_every_setting_is_documented(model):
    for name in model.model_fields:
        assert f"| `{name}` |" in page("docs/configuration.md")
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

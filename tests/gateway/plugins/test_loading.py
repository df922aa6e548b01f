"""How plugins are found, listed, started and begun."""

import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from pydantic import BaseModel, Field, create_model

from gateway import LogitsProcessor, StartupError, hookimpl
from gateway.cli import main
from tests.support.pages import files_in, install
from tests.support.plugins import plugin
from tests.support.process import gateway_process
from tests.support.server import BACKENDS, Client, float32

TUTORIAL = files_in("docs/plugin-tutorial.md")


def claiming(**fields):
    return plugin(gateway_request_fields=lambda: create_model("Fields", **fields))


async def waiting():
    pass


class Forgetful:
    @hookimpl
    def gateway_prepare(self):
        pass

    def gateway_search(self):
        pass


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (plugin(gateway_serch=lambda: None), "Did you mean 'gateway_search'"),
        (plugin(gateway_search=lambda request: None), "request"),
        (plugin(gateway_search=lambda model=None: None), "'model' plainly"),
        (plugin(gateway_search=lambda *, model: None), "'model' plainly"),
        (plugin(gateway_backend=waiting), "cannot be async"),
        (plugin(gateway_request_fields=lambda: {"mood": str}), "as a pydantic class"),
        (Forgetful, "gateway_search lacks its @hookimpl"),
        (BaseModel, "cannot start"),
        (plugin(), "it has no hooks"),
        (claiming(echo=(bool, False)), "'echo' both claim 'echo'"),
        (claiming(stream=(bool, False)), "the core's 'stream'"),
        (claiming(mood=(str, ...)), "'mood' a default"),
        (claiming(mood=(str, Field("", alias="Mood"))), "no alias"),
        (plugin(gateway_backend=lambda: 1 / 0), r"ZeroDivisionError.*test_loading.py, line \d+"),
    ],
)
def test_a_faulty_plugin_stops_start_up_by_name(serve, faulty, message):
    with pytest.raises(StartupError, match=rf"'faulty'[\s\S]*{message}"):
        serve(extra={"faulty": faulty})


def test_a_file_is_a_plugin_with_its_own_settings(serve, tmp_path):
    (tmp_path / "mine.py").write_text(TUTORIAL["no_digits.py"])
    section = {"path": f"{tmp_path}/mine.py:NoDigitsPlugin", "digits": "2"}
    client = serve(plugins={"mine": section})
    request = {"prompt": "Go", "max_tokens": 2, "logit_bias": {"50": 100, "52": 80}}
    assert [client.text(**request, no_digits=ban) for ban in (False, True)] == ["22", "44"]


@pytest.mark.parametrize(
    ("code", "path", "message"),
    [
        ("\nimport nowhere", "mine.py", "'mine' cannot start: ModuleNotFoundError"),
        ("\n1 / 0", "mine.py", "mine.py, line 2)"),
        ("def broken(", "mine.py", "'mine' cannot start: SyntaxError"),
        ("raise SystemExit(0)", "mine.py", "'mine' cannot start: it exits"),
        ("", "mine.py:Missing", "Missing"),
        (TUTORIAL["no_digits.py"], "mine.py", "add `:ClassName` to its path"),
        ("", "mien.py", "line 3: plugins.mine.path: there is no Python file at mien.py"),
    ],
    ids=range(7),
)
def test_a_faulty_file_stops_start_up_by_name(tmp_path, monkeypatch, capsys, code, path, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(code)
    (tmp_path / "a.yaml").write_text(f"plugins:\n  mine:\n    path: {path}\n")
    assert main(["serve", "--config", "a.yaml"]) == 2
    assert message in capsys.readouterr().err


def test_a_processor_that_returns_new_logits_is_not_ignored(serve):
    class Doubling(LogitsProcessor):
        def apply(self, logits, branch):
            return 2 * logits

    client = serve(extra={"mine": plugin(gateway_logits_processor=lambda: Doubling())})
    assert "'mine' failed" in client.error(500, prompt="Go")["message"]


def test_plugins_are_listed_with_versions_hooks_and_fields(tmp_path, capsys):
    off = "{confidence: false, contrast: false, decisions: false, echo: false}"
    (tmp_path / "a.yaml").write_text(f"plugins: {off}")
    assert main(["plugins", "--config", str(tmp_path / "a.yaml")]) == 0
    origin = f"(pluggable-gateway {version('pluggable-gateway')})"
    assert capsys.readouterr().out.startswith(
        f"anthropic {origin}\n"
        "  hooks:  gateway_endpoints\n"
        f"bad_words {origin}\n"
        "  hooks:  gateway_logits_processor, gateway_request_fields\n"
        "  fields: bad_words\n"
        f"batches {origin}\n"
        "  hooks:  gateway_endpoints, gateway_find_file, gateway_lifespan\n"
        f"beam_search {origin}\n"
        "  hooks:  gateway_prepare, gateway_request_fields, gateway_search\n"
        "  fields: use_beam_search, length_penalty, early_stopping\n"
        f"confidence {origin}: off\n"
        f"contrast {origin}: off\n"
        f"decisions {origin}: off\n"
        f"documents {origin}\n"
        "  hooks:  gateway_read_document\n"
        f"echo {origin}: off\n"
        f"embeddings {origin}\n"
    )


def test_new_plugin_writes_the_tutorials_package_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["new-plugin", "no-digits"]) == 0
    written = {path.name: path.read_text() for path in (tmp_path / "no-digits").iterdir()}
    assert written == {name: TUTORIAL[name] for name in written}
    for name in ("no-digits", "../up", "1st", "json", "class", "", "echo", "stream", "beam-search"):
        assert main(["new-plugin", name]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["no-digits"]


def test_the_tutorials_package_installs_passes_its_tests_and_serves(tmp_path, toy):
    package = tmp_path / "no-digits"
    package.mkdir()
    for name, text in TUTORIAL.items():
        (package / name).write_text(text)
    env = os.environ | {"PYTHONPATH": str(install(package, tmp_path / "site"))}
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=package, env=env, check=True)

    models = {name: float32(toy(), name) for name in BACKENDS}
    config = package / "tutorial.yaml"
    config.write_text(f"{config.read_text()}models: {models}\n")
    with gateway_process("--config", str(config), env=env) as process:
        sdk = Client(process.url).sdk
        for model in BACKENDS:
            for fields in ({}, {"use_beam_search": True}):
                free, banned = (
                    sdk.completions.create(
                        model=model,
                        prompt="Go",
                        n=2,
                        logit_bias={"49": 100, "48": 80},
                        extra_body={"no_digits": ban, **fields},
                    ).choices
                    for ban in (False, True)
                )
                assert (free[0].text, banned[0].text) == ("1" * 16, "0" * 16)
                assert "1" not in banned[1].text

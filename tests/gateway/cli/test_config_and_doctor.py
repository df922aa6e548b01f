"""`gateway doctor` and `gateway config`, and the files that they read."""

import re

import pytest
import yaml

from gateway.cli import main
from tests.support.lazy import torch
from tests.support.pages import ROOT

PLUGIN = """
from pydantic import BaseModel
from gateway import Backend, hookimpl

class Broken:
    class Settings(BaseModel):
        headers: dict[str, str] = {}
        size: int = 3

    def __init__(self, settings): ...

    @hookimpl
    def gateway_backend(self):
        return Backend("broken", self.Settings, print, devices=lambda: __import__("no_such_engine"))
"""


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.py").write_text(PLUGIN)

    def run(command, content):
        (tmp_path / "a.yaml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        status = main([command, "--config", "a.yaml"])
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


@pytest.mark.slow
def test_the_doctor_says_what_works_and_why_not(run, monkeypatch):
    monkeypatch.setenv("PATH", "")
    lines = run("doctor", "plugins: {broken: {path: 'broken.py:Broken'}}").splitlines()[1:]
    found = {name: " ".join(rest) for name, *rest in map(str.split, lines)}
    assert found["torch"].startswith(f"yes torch {torch.version.__version__}")
    assert found["llama_cpp"].startswith("yes llama-cpp-python 0.3.38")
    assert found["tensorrt_llm"].startswith("no it needs an NVIDIA GPU")
    assert found["broken"].startswith("no it is installed, and fails with ModuleNotFoundError")


def test_the_effective_settings_have_the_defaults_and_no_secret(run, monkeypatch):
    monkeypatch.setenv("GATEWAY_PORT", "81")
    names = ("X-Api-Key", "apikey", "accessToken", "Cookie")
    config = {
        "server": {
            "api_keys": ["hush1", {"key": "hush2", "name": "ann"}],
            "ray": "ray://h?a=hush6",
        },
        "models": {
            "m": {"source": "http://127.0.0.1:1/v1?sig=hush3", "options": {"api_key": "hush4"}}
        },
        "plugins": {
            "broken": {"path": "broken.py:Broken", "headers": dict.fromkeys(names, "hush5")},
            "echo": False,
        },
    }
    printed = run("config", yaml.safe_dump(config))
    assert "hush" not in printed
    found = yaml.safe_load(printed)
    assert (found["server"]["port"], found["server"]["api_keys"][1]["name"]) == (81, "ann")
    assert (found["models"]["m"]["options"]["retries"], found["limits"]["n"]) == (2, 128)
    plugins = found["plugins"]
    assert (plugins["echo"], plugins["logprobs"], plugins["broken"]["size"]) == (False, True, 3)


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*.yaml")), ids=lambda path: path.name)
def test_an_example_means_the_same_however_it_is_saved(run, path, monkeypatch):
    text = "# Café\n" + path.read_text()
    for name in re.findall(r"\$\{(\w+)", text):
        monkeypatch.setenv(name, f"{name}-value")
    expected, windows = run("config", text), text.replace("\n", "\r\n")
    assert expected.startswith("server:")
    for encoding in ("utf-8-sig", "utf-16"):
        assert run("config", windows.encode(encoding)) == expected
    assert run("config", ("\ufeff" + text).encode("utf-16-be")) == expected

    lines = text.splitlines(keepends=True)
    at = next(at for at, line in enumerate(lines) if line.startswith("    source:"))
    for wrong in (lines[at], lines[at].replace("    source", "\tlazy")):
        changed = "".join([*lines[: at + 1], wrong, *lines[at + 1 :]])
        assert f"a.yaml, line {at + 2}: " in run("config", changed)

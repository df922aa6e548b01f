"""`gateway connect` prints what each agent's own parser reads, or starts the agent."""

import json
import os
import subprocess
import sys
import tomllib

import pytest

from gateway.cli import main

NAME = 'o\'dd $(name) "1"'


@pytest.fixture
def connect(serve, capsys, monkeypatch):
    client = serve(others={NAME: {"lazy": True}}, server={"api_keys": ["secret"]})
    monkeypatch.setenv("GATEWAY_KEY", "secret")

    def run(*arguments):
        status = main(["connect", *arguments, "--url", f"{client.url}/v1"])
        return status, *capsys.readouterr()

    run.url = client.url
    return run


def test_each_agent_is_told_the_models_name_and_context(connect):
    status, text, warning = connect("claude", "--model", NAME)
    script = f'{text}echo "$ANTHROPIC_MODEL,$CLAUDE_CODE_MAX_CONTEXT_TOKENS,$ANTHROPIC_AUTH_TOKEN"'
    assert subprocess.check_output(["sh", "-c", script], text=True) == f"{NAME},8192,secret\n"
    assert (status, "secret" in text) == (0, False)
    assert "a context of 8192 tokens, and claude needs" in warning

    codex = tomllib.loads(connect("codex", "--model", NAME)[1])
    assert (codex["model"], codex["model_context_window"]) == (NAME, 8192)
    assert codex["model_providers"]["gateway"]["base_url"] == f"{connect.url}/v1"

    _, text, warning = connect("opencode", "--context", "40000")
    models = json.loads(text.partition("\n")[2])["provider"]["gateway"]["models"]
    assert (models["fake"]["limit"]["context"], warning) == (40_000, "")


def test_mistakes_are_named(connect, monkeypatch):
    status, _, error = connect("codex", "--model", "absent")
    assert (status != 0, "absent" in error) == (True, True)
    monkeypatch.delenv("GATEWAY_KEY")
    assert "needs a valid key in the variable GATEWAY_KEY" in connect("codex")[2]


def test_run_starts_the_agent_and_writes_no_file(connect, tmp_path):
    (agent := tmp_path / "claude").write_text(
        '#!/bin/sh\necho "$ANTHROPIC_MODEL,$ANTHROPIC_API_KEY,$2"'
    )
    agent.chmod(0o700)
    env = os.environ | {"PATH": str(tmp_path), "HOME": str(tmp_path), "ANTHROPIC_API_KEY": "mine"}
    command = ["-m", "gateway", "connect", "claude", "--url", connect.url, "--run", "-p", "a b"]
    assert subprocess.check_output([sys.executable, *command], env=env) == b"fake,,a b\n"
    assert list(tmp_path.iterdir()) == [agent]


def test_claude_keeps_its_own_key_at_home_and_waits_for_a_long_prompt(connect):
    script = f'{connect("claude")[1]}echo "$ANTHROPIC_API_KEY,$API_TIMEOUT_MS"'
    env = os.environ | {"ANTHROPIC_API_KEY": "mine"}
    assert subprocess.check_output(["sh", "-c", script], env=env) == b",3600000\n"

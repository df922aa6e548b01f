"""`gateway service`"""

import plistlib
import shutil
import subprocess

import pytest

from gateway.cli import main

AWKWARD = 'a "b" \\ 100% $HOME é\nExecStartPre=/bin/false'


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "my 100% folder").mkdir()
    (folder / "a.yaml").write_text("{server: {api_keys: ['${MY_KEY}']}, models: {m: {source: a}}}")
    monkeypatch.chdir(folder)
    for name in ("MY_KEY", "GATEWAY_KEY", "UNRELATED"):
        monkeypatch.setenv(name, "50% $x")

    def run(*arguments):
        assert main(["service", "a.yaml", "--port", "0", "--draft", AWKWARD, *arguments]) == 0
        return capsys.readouterr()

    return run


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="This machine has no systemd.")
def test_systemd_reads_the_arguments_and_the_variables_as_they_were_given(printed, tmp_path):
    text, steps = printed()
    (unit := tmp_path / "gateway.service").write_text(text)
    assert "journalctl --user" in steps
    environment = {"XDG_RUNTIME_DIR": str(tmp_path), "SYSTEMD_LOG_LEVEL": "warning"}
    command = [shutil.which("systemd-analyze"), "--user", "--man=no", "verify", unit]
    assert subprocess.run(command, env=environment, capture_output=True, check=True).stderr == b""
    environment["SYSTEMD_LOG_LEVEL"] = "debug"
    dump = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    assert f"WorkingDirectory: {tmp_path}/my 100% folder\n" in dump
    assert "Environment: MY_KEY=50% $x\n" in dump
    # It shows the command as a shell would take it, before `$$` becomes `$`.
    assert r'''--draft "a \"b\" \\ 100% \$\$HOME é\nExecStartPre=/bin/false"''' in dump
    assert "UNRELATED" not in text
    assert "GATEWAY_KEY" not in text


def test_a_launchd_file_has_the_same(printed):
    text, steps = printed("--launchd")
    job = plistlib.loads(text.encode())
    assert job["ProgramArguments"][-6:] == ["serve", "a.yaml", "--port", "0", "--draft", AWKWARD]
    assert job["EnvironmentVariables"]["MY_KEY"] == "50% $x"
    assert "launchctl bootstrap" in steps


def test_a_wrong_setting_gives_no_unit(capsys):
    assert main(["service", "--port", "x"]) == 2
    assert not capsys.readouterr().out

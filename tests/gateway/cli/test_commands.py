"""chat, batch, pull, models and rm, and the flags that they share with serve."""

import codecs
import io
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from huggingface_hub import scan_cache_dir
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from gateway import StartupError
from gateway.cli import main, parse_arguments
from gateway.cli.conversation import Conversation
from gateway.settings.sources import Sources
from gateway.testing import ScriptedRunner, babble, saying
from tests.support.plugins import SLOW_BACKEND, plugin
from tests.support.server import user, wait_until

GATEWAY = [sys.executable, "-m", "gateway"]


@pytest.fixture
def config(tmp_path):
    """A file with a scripted model, which writes a letter in each 2 ms."""
    model = {"source": "m", "backend": "slow", "options": {"delay": 0.002}}
    (path := tmp_path / "a.yaml").write_text(
        json.dumps({"models": {"m": model}, "plugins": SLOW_BACKEND})
    )
    return str(path)


def settings_for(*arguments):
    return Sources(vars(parse_arguments(["serve", *arguments]))).settings()


def test_flags_stand_for_settings(config, monkeypatch):
    monkeypatch.setenv("GATEWAY_API_KEY", "a client's")
    flags = "a/b-1.5 --name mine --context 99 --threads 3 --api-key 12 --api-key k --set limits.n=4"
    settings = settings_for(*flags.split(), "--set", "model.defaults.stop=[a=b, é]")
    model = settings.models["mine"]
    assert (model.source, model.context_length, int(model.options["threads"])) == ("a/b-1.5", 99, 3)
    assert [it.key.get_secret_value() for it in settings.server.api_keys] == ["12", "k"]
    assert (settings.limits.n, model.defaults) == (4, {"stop": ["a=b", "é"]})
    assert settings_for(config) == settings_for("--config", config)
    assert not settings_for(config).server.api_keys
    for wrong in "--set a=2024-13-45", "--api-key a --set server.api_keys.0=b", "--draft a":
        with pytest.raises(StartupError, match=r"^--(set|draft)"):
            settings_for("--name", "draft", *wrong.split())
    for wrong in ["--name", "a"], ["--config", config], ["--set", "limits.n"], ["--set", "a=["]:
        with pytest.raises(StartupError, match=wrong[0]):
            settings_for(config, *wrong)


def test_config_prints_text_as_it_is_and_a_wrong_set_is_located(tmp_path, capsys):
    (tmp_path / "a.yaml").write_text("models: {東京: {source: a}}", encoding="utf-8")
    assert main(["config", str(tmp_path / "a.yaml")]) == 0
    assert "東京:" in capsys.readouterr().out
    assert main(["serve", "--set", "limits.nn=1"]) == 2
    assert "the command line: limits.nn: unknown key" in capsys.readouterr().err


def test_a_package_can_add_a_command(tmp_path, monkeypatch, capsys):
    (info := tmp_path / "greeter-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: greeter\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[gateway.commands]\ngreet = greeter:run\n")
    (tmp_path / "greeter.py").write_text(
        "def run(arguments):\n    print(arguments)\n    return 7\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["greet", "--help", "a"]) == 7
    for flag in "--help", "--version":
        with pytest.raises(SystemExit):
            main([flag])
    out = capsys.readouterr().out
    assert out.startswith("['--help', 'a']\n")
    assert "from greeter" in out
    assert "\ngateway 0." in out


def test_a_piped_chat_with_a_server_prints_only_the_reply(serve, monkeypatch, capsys):
    client = serve(others={"other": {}}, server={"api_keys": ["k"]})
    runner = client.runners["other"]
    runner.script = saying("Far away.")

    def chat(*flags):
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BytesIO(codecs.BOM_UTF8 + b"A\r\nB\r\n"))
        )
        return main(["chat", f"{client.url}/v1", "--model", "other", "--system", "Be.", *flags])

    assert chat("--api-key", "k", "--max-tokens", "3") == 0
    assert capsys.readouterr().out == "Far\n"
    assert bytes(id for id in runner.fed if id < 256).startswith(b"system: Be.user: A\nBassistant:")
    assert chat("--temperature", "9") == chat() == 2
    assert "temperature: should be" in capsys.readouterr().err
    assert main(["chat", "--model", "maker/other"]) == 2
    assert "give it without a flag" in capsys.readouterr().err


def test_a_chat_in_a_terminal_has_history_editing_and_ctrl_c(serve):
    def script(tokens):
        asked = bytes(id for id in tokens if id < 256).rpartition(b"user: ")[2]
        return (babble if asked.startswith(b"on") else saying("Hi\x1b[2J"))(tokens)

    seen = []
    spy = plugin(
        gateway_prepare=lambda generation: seen.append(
            [it["content"] for it in generation.prompt.messages]
        )
    )
    client = serve(ScriptedRunner(script, delay=0.002), others={"other": {}}, extra={"spy": spy})
    client.runners["other"].script = saying("Other")
    terminal, its_end = pty.openpty()
    ends = {"stdin": its_end, "stdout": its_end, "stderr": its_end}
    with subprocess.Popen(
        [*GATEWAY, "chat", f"{client.url}/v1"], **ends, env=os.environ | {"TERM": "dumb"}
    ) as process:

        def type_and_read(keys, until=b">>> "):
            os.write(terminal, keys)
            shown = b""
            while not re.search(until, shown):
                assert select.select([terminal], [], [], 60)[0], shown
                shown += os.read(terminal, 4096)
            return shown

        try:
            assert b"This is fake." in type_and_read(b"")
            assert b"Hi[2J" in type_and_read(b"ello\x01H\n", rb"2J\s+>>> ")
            type_and_read(b"on\n", rb"on\s+\w{5}")
            process.send_signal(signal.SIGINT)
            type_and_read(b"")
            wait_until(lambda: not client.gateway.models[0].load)
            type_and_read(b"\x10\x10\n", rb"2J\s+>>> ")
            type_and_read(b"/clear\n", rb"again.\s+>>> ")
            type_and_read(b"New\nlines\n", rb"2J\s+>>> ")
            type_and_read(b"/help\n", rb"/system TEXT[^>]+>>> ")
            type_and_read(b"/modle x\n", rb"Did you mean /model\?\s+>>> ")
            type_and_read(b"/model\n", rb"This is fake. The others are:\s+other\s+>>> ")
            type_and_read(b"/model othre\n", rb"Did you mean 'other'\?\s+>>> ")
            type_and_read(b"/model other\n", rb"This is other.\s+>>> ")
            type_and_read(b"/system Be brief.\n", rb"is set.\s+>>> ")
            type_and_read(b"//help\n", rb"Other\s+>>> ")
            os.write(terminal, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
    first, reply, second, stopped, third = seen[2]
    assert (first, reply, second, third, seen[3]) == (
        "Hello",
        "Hi\x1b[2J",
        "on",
        "Hello",
        ["New\nlines"],
    )
    assert len(stopped) >= 5
    assert seen[4:] == [["Be brief.", "New\nlines", "Hi\x1b[2J", "/help"]]


def test_a_conversation_goes_on_with_another_model_or_stays_with_its_own(tmp_path):
    model = {"source": "m", "backend": "slow", "options": {"delay": 0}}
    models = {
        "a": model | {"defaults": {"max_tokens": 1}},
        "b": model | {"defaults": {"max_tokens": 2}},
    }
    (path := tmp_path / "a.yaml").write_text(
        json.dumps({"models": models, "plugins": SLOW_BACKEND})
    )
    with closing(Conversation(parse_arguments(["chat", str(path)]))) as conversation:

        def length():
            return sum(len(it.tokens) for it in conversation.ask("Go", lambda _: None))

        assert (conversation.name, length()) == ("a", 1)
        conversation.switch("b")
        with pytest.raises(StartupError, match=r"absent\.gguf"):
            conversation.switch("absent.gguf")
        assert (conversation.name, length(), conversation.other_models()[0]) == ("b", 2, "a")


def test_the_bare_command_shows_examples_that_parse_and_a_wrong_one_the_nearest(capsys):
    for arguments in ([], ["serve", "--help"]):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
        examples = re.findall(r"^  gateway (.+?)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
        assert len(examples) > 3
        assert all(parse_arguments(each.split()).command for each in examples)
    for wrong, right in {"sevre": "serve", "list": "models", "run": "chat"}.items():
        with pytest.raises(SystemExit, match="2"):
            main([wrong])
        assert f"Did you mean '{right}'?" in capsys.readouterr().err


def line(name, **body):
    body = body or {"messages": user(name), "max_tokens": 3, "seed": 1}
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def results_in(path):
    return [json.loads(each) for each in path.read_text().splitlines()]


def test_a_batch_answers_as_a_server_does_and_reports_each_bad_line(
    config, serve, tmp_path, capsys
):
    bad = ["{", "[]", line("a"), line("c", prompt="Go", stream=True), line("d", prompt="Go", n=0)]
    lines = [line("a"), "", *bad, line("é")]
    (input := tmp_path / "in").write_bytes(codecs.BOM_UTF8 + "\r\n".join(lines).encode())
    command = ["batch", config, "--input", str(input), "--output", str(output := tmp_path / "out")]
    assert main(command) == 1
    assert capsys.readouterr() == ("", "2 answered, 5 failed\n")
    texts = {
        it["custom_id"]: it["response"]["body"]["choices"][0]["message"]["content"]
        for it in results_in(output)
        if not it["error"]
    }
    client = serve()
    assert texts == {name: client.text(messages=user(name), max_tokens=3, seed=1) for name in "aé"}
    errors = sorted(it["error"]["message"] for it in results_in(output) if it["error"])
    starts = [
        "Line 3: it is not JSON",
        "Line 4: should",
        "Line 5: custom_id",
        "Line 6: body.stream",
        "n: ",
    ]
    assert all(map(str.startswith, errors, starts))

    answers = [it for it in results_in(output) if not it["error"]]
    output.write_bytes(output.read_bytes() + b"\r\n")
    input.write_text("\n".join([line("d"), *lines[:1], lines[-1]]))
    assert main(command) == 0
    *kept, mended = results_in(output)
    assert (kept, mended["custom_id"], mended["error"]) == (answers, "d", None)
    before = output.read_bytes()
    for content in line("other").encode(), line("a").encode("utf-16"):
        input.write_bytes(content)
        assert main(command) == 2
    assert output.read_bytes() == before
    input.write_text(line("a"))
    assert main([*command[:-1], str(input)]) == 2
    assert input.read_text() == line("a")


@pytest.mark.slow
@pytest.mark.parametrize("cause", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_killed_batch_resumes_and_loses_or_repeats_nothing(config, tmp_path, cause):
    names = [str(n) for n in range(160)]
    (input := tmp_path / "in").write_text(
        "\n".join(line(it, prompt=it, max_tokens=20) for it in names)
    )
    command = ["batch", config, "--input", str(input), "--output", str(output := tmp_path / "out")]
    with subprocess.Popen([*GATEWAY, *command], stderr=subprocess.PIPE) as process:
        wait_until(lambda: output.exists() and output.stat().st_size, 60)
        process.send_signal(cause)
        assert (process.communicate(timeout=60)[1], abs(process.returncode) % 128) == (b"", cause)
    kept = output.read_bytes()
    assert kept.count(b"\n") < len(names)
    output.write_bytes(kept + kept[:50])
    assert main(command) == 0
    assert output.read_bytes().startswith(kept)
    assert sorted(it["custom_id"] for it in results_in(output)) == sorted(names)


def test_pull_models_and_rm(toy, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    for name in "b", "b-2":
        (snapshot := tmp_path / "hub" / f"models--a--{name}" / "snapshots" / ("0" * 40)).mkdir(
            parents=True
        )
        (blob := snapshot.parents[1] / "blobs" / "e").parent.mkdir()
        blob.write_bytes(bytes(2_000_000))
        (snapshot / "model.safetensors").symlink_to("../../blobs/e")
        assert publish_blob_to_shared_store(
            blob_path=str(blob),
            xet_hash=name[-1] * 64,
            cache_dir=tmp_path / "hub",
            expected_size=2_000_000,
        )

    def listed():
        capsys.readouterr()
        assert main(["models"]) == 0
        return [each.split() for each in capsys.readouterr().out.splitlines()[:-1]]

    def rm(answer, *arguments):
        monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
        return main(["rm", *arguments])

    for quantization in "f32", "f16":
        assert main(["pull", str(toy()), "--quantization", quantization]) == 0
    assert "Converting:" not in capsys.readouterr().err
    first, second, *converted = before = listed()
    assert (first, [it[2] for it in converted]) == (
        ["2.0", "MB", "downloaded", "a/b"],
        ["converted"] * 2,
    )
    assert [rm("", "a/b"), rm("n\n", "a/b"), rm("y\n", "a/b", "a/*"), rm("y\n", str(toy()))] == [
        1,
        1,
        2,
        2,
    ]
    assert listed() == before
    assert rm("y\n", "a/b") == rm("", converted[0][3], "--yes") == 0
    assert listed() == [second, converted[1]]
    assert scan_cache_dir(tmp_path / "hub").size_on_disk == 2_000_000


def test_a_batch_has_one_result_for_each_custom_id_however_its_input_changes(config, tmp_path):
    input, output = tmp_path / "in", tmp_path / "out"

    def run(*lines):
        input.write_text("\n".join(lines))
        main(["batch", config, "--input", str(input), "--output", str(output)])
        named = [it for it in results_in(output) if it["custom_id"]]
        assert sorted(it["custom_id"] for it in named) == ["a", "b"]
        return {it["custom_id"]: it for it in named}

    first, longer = run(line("a"), line("b")), line("b", prompt="Go", max_tokens=7)
    assert run(json.dumps(json.loads(line("a")), separators=(" ,", ":")), line("b")) == first
    changed = run(line("a"), longer, line("b"))
    assert changed["a"] == first["a"]
    assert changed["b"]["response"]["body"]["usage"]["completion_tokens"] == 7
    assert results_in(tmp_path / "out.replaced") == [first["b"]]
    assert run(line("a"), line("b"), longer)["b"]["id"] == first["b"]["id"]


def test_a_batch_for_a_server_asks_each_lines_model_and_waits_for_its_turn(serve, tmp_path):
    keys = [{"key": "k", "concurrent_requests": 4}]
    client = serve(ScriptedRunner(saying("one")), others={"other": {}}, server={"api_keys": keys})
    client.runners["other"].script = saying("two")
    client.runner.delay = client.runners["other"].delay = 0.01
    models = ["fake", "other"] * 15
    lines = (line(str(at), model=it, prompt="Go:", max_tokens=9.0) for at, it in enumerate(models))
    (input := tmp_path / "in").write_text("\n".join(lines))
    flags = ["--input", str(input), "--output", str(output := tmp_path / "out")]
    assert main(["batch", f"{client.url}/v1", "--set", "model.options.api_key=k", *flags]) == 0
    results = sorted(results_in(output), key=lambda it: int(it["custom_id"]))
    assert [it["response"]["body"]["choices"][0]["text"] for it in results] == ["one", "two"] * 15

"""A long prompt's progress, and caching a prompt ahead of its question."""

from gateway.cli import main
from gateway.testing import ScriptedRunner
from tests.support.responses import whole
from tests.support.server import text_of, user, wait_until

LONG = "word " * 60


def test_a_stream_reports_its_prefill_as_llama_server_does(serve):
    client, asked = serve(), {"prompt": LONG, "max_tokens": 3, "seed": 1}
    chunks = client.chunks(**asked, return_progress=True)
    reports = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    counts = [report["processed"] for report in reports]
    assert (counts, counts[-1]) == (sorted(counts), 300)
    assert len(set(counts)) >= 300 / client.runner.capacity.batch_tokens
    assert {(report["total"], report["cache"]) for report in reports} == {(300, 0)}
    plain = client.chunks(**asked)
    assert text_of(chunks) == text_of(plain)
    assert not any("prompt_progress" in chunk for chunk in plain)
    [first, *_] = client.chunks(prompt=LONG + "a" * 99, max_tokens=1, return_progress=True)
    assert first["prompt_progress"]["cache"] == 300


def test_ps_shows_how_much_of_a_prompt_is_read(serve, capsys, monkeypatch):
    monkeypatch.setenv("GATEWAY_KEY", "k")
    client = serve(ScriptedRunner(delay=0.05), server={"api_keys": [{"key": "k", "admin": True}]})
    body = {"prompt": LONG * 20, "stream": True}

    def shows_it():
        assert main(["ps", client.url]) == 0
        return "/6000" in capsys.readouterr().out

    with client.with_key("k").http.stream("POST", "/v1/completions", json=body):
        wait_until(shows_it)


def test_prewarm_caches_the_prompt_and_generates_nothing(serve):
    client, options = serve(), {"prompt_cache_options": {"prewarm": True}}
    assert client.reply(messages=user(LONG), **options)["usage"]["completion_tokens"] == 0
    usage = client.reply(messages=user(LONG), max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1
    warmed = whole(client, input=LONG.upper(), **options)
    assert (warmed["status"], warmed["output"]) == ("completed", [])
    usage = whole(client, input=LONG.upper(), max_output_tokens=1)["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == usage["input_tokens"] - 1

"""`isolate: true`, with real processes, real crashes and real signals."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gateway import Pipeline, RequestError, SettingError, StartupError
from tests.support.plugins import MISBEHAVING, SLOW_BACKEND, plugin
from tests.support.process import has_ended, serving_process
from tests.support.replicas import SEEDED, the_api_is_the_same
from tests.support.server import (
    COMPLETIONS,
    float32,
    read_reply,
    running,
    wait_until,
    wait_until_still,
)


def config(steps=None, *, model=(), **more):
    options = {"delay": 0.001} | ({"folder": str(steps)} if steps else {})
    own = {"source": "m", "backend": "slow", "isolate": True, "options": options, **dict(model)}
    return {"models": {"m": own}, "plugins": SLOW_BACKEND | MISBEHAVING, **more}


def child_of(client):
    return psutil.Process(client.choice(prompt="Go", max_tokens=1, model="m", fault="pid")["pid"])


def is_ready(client):
    return client.http.get("/ready").is_success


def test_it_serves_as_a_model_in_the_front_does(serve, tmp_path):
    def steps():
        return sum(file.stat().st_size for file in tmp_path.iterdir())

    with running(config(tmp_path)) as client:
        the_api_is_the_same(client, local := serve(plugins=MISBEHAVING))
        raised = SEEDED | {"prompt": ["a", "b"], "fault": "n"}
        assert client.texts(**raised) == local.texts(**raised)
        assert child_of(client).ppid() == os.getpid()
        body, before = {"prompt": "Go", "max_tokens": 4000, "stream": True, "fault": "pad"}, steps()
        with client.unread(**body) as slow, client.unread(**body):
            wait_until(lambda: steps() > before)
            assert wait_until_still(steps) - before < 3000
            assert (
                'gateway_running{backend="slow",model="m"} 2.0' in client.http.get("/metrics").text
            )
            assert read_reply(slow).count(b"padding") == 4000
        wait_until(lambda: client.gateway.models[0].generator.gauges()["running"] == 0)


def test_a_crash_fails_only_its_own_requests_and_a_route_falls_back_until_it_is_back():
    settings = config()
    settings["models"]["spare"] = {"source": "spare", "backend": "slow"}
    settings["plugins"] |= {"routing": {"routes": {"any": ["m", "spare"]}, "cooldown_seconds": 0}}
    with serving_process(settings) as client, ThreadPoolExecutor() as pool:
        first = child_of(client)
        other = pool.submit(client.text, prompt="Go", max_tokens=100, model="spare")
        error = client.error(503, **SEEDED, fault="crash")
        assert (error["code"], "crashed" in error["message"]) == ("model_crashed", True)
        refused = client.post(SEEDED)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert client.reply(**SEEDED, model="any")["model"] == "spare"
        assert len(other.result()) == 100
        wait_until(lambda: client.post(SEEDED).is_success)
        assert child_of(client) != first
        *_, last = client.frames(**SEEDED, fault="crash")
        assert json.loads(last.removeprefix("data: "))["error"]["code"] == "model_crashed"
        wait_until(lambda: client.post(SEEDED).is_success)
        log = client.process.log.read_text()
    assert re.findall(r"'m' was killed by SIGSEGV. It restarts in (\S+) sec", log) == ["0.5", "1"]
    assert re.search(r'misbehaving.py", line \d+ in apply', log)


def test_any_hang_ends_the_process_and_logs_where_it_was():
    with serving_process(config(model={"watchdog_seconds": 1})) as client:
        for fault, place in (("sleep", "apply"), ("gil", "apply"), ("loop", "gateway_logits_proc")):
            child, logged = child_of(client), len(client.process.log.read_text())
            assert "hung" in client.error(503, **SEEDED, fault=fault)["message"]
            assert not is_ready(client)
            wait_until(lambda: is_ready(client))
            assert has_ended(child)
            log = client.process.log.read_text()[logged:]
            assert re.search(rf'misbehaving.py", line \d+,? in {place}', log)


def test_a_hook_that_tokenises_on_the_event_loop_does_not_hang_along_with_the_process(monkeypatch):
    monkeypatch.setattr("gateway.workers.pipe.LOOP_SECONDS", 1)
    with running(config(model={"watchdog_seconds": 3})) as client:
        client.reply(**SEEDED, fault="measure")
        child_of(client).suspend()
        assert client.error(503, **SEEDED, fault="measure")["code"] == "model_crashed"
        wait_until(lambda: client.post(SEEDED | {"fault": "measure"}).is_success)


def test_unloading_ends_all_its_processes_and_so_does_killing_the_front():
    with serving_process(config()) as client:

        def family():
            client.reply(**SEEDED, guided_regex="a+")  # This starts a grandchild.
            group = os.getpgid(child_of(client).pid)
            everyone = psutil.Process(client.process.popen.pid).children(recursive=True)
            found = [each for each in everyone if os.getpgid(each.pid) == group]
            assert len(found) >= 3
            return found

        first = family()
        assert client.http.post("/admin/models/m/unload").json()["state"] == "unloaded"
        assert all(map(has_ended, first))
        second = family()
        with client.unread(**SEEDED, fault="gil"):
            wait_until(lambda: not is_ready(client))
            client.process.popen.kill()
            wait_until(lambda: all(map(has_ended, second)))


def test_ctrl_c_reaches_only_the_front_which_drains():
    with serving_process(config(), process_group=0) as client:
        child, body = child_of(client), SEEDED | {"max_tokens": 500, "stream": True}
        with client.http.stream("POST", COMPLETIONS, json=body) as stream:
            os.killpg(client.process.popen.pid, signal.SIGINT)
            assert stream.read().endswith(b"data: [DONE]\n\n")
        client.process.popen.wait()
        assert has_ended(child)
        assert "ERROR" not in client.process.log.read_text()


def test_a_load_that_fails_says_why():
    missing = {"source": "/no/such.gguf", "isolate": True}
    with pytest.raises(SettingError, match=r"models\.m\.source: there is no file"):
        running({"models": {"m": missing}}).__enter__()
    with pytest.raises(StartupError, match="the plugin 'local' cannot be sent"):
        running(config(), {"local": plugin(gateway_finished=lambda: None)}).__enter__()


def test_a_real_model_gives_the_same_reply_from_a_pipeline(toy):
    settings, replies = float32(toy(), "llama_cpp", threads=1), []
    for isolate in (False, True):
        with Pipeline(**settings, isolate=isolate) as pipeline:
            reply = pipeline.chat("Hello", seed=1, max_tokens=8, guided_regex="[a-z]+")
            replies.append((reply, pipeline.tokenizer.encode("Hello")))
            with pytest.raises(RequestError, match="no token 999"):
                pipeline.generate([999])
    assert replies[0] == replies[1]

"""Loading and unloading."""

import asyncio
import json
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing

import httpx
import pytest
import yaml
from pydantic import BaseModel

from gateway import Backend, GatewayError, Generation, Sampling, StartupError
from gateway.api.operations import _any_can_serve
from gateway.api.server import Server
from gateway.testing.scripted import ScriptedRunner
from gateway.testing.serving import make_gateway
from gateway.utils.concurrency import run_all
from tests.support.plugins import SLOW_BACKEND, plugin
from tests.support.process import gateway_process
from tests.support.reference import SMOL
from tests.support.server import COMPLETIONS, Client, error_in, running, starting, wait_until

GO = {"prompt": "Go", "max_tokens": 1}
LAZY = {"lazy": True}


class Shelf:
    """A backend that makes a runner for each load, fails where told to, and can be held up."""

    class Options(BaseModel):
        pass

    def __init__(self):
        self.runners, self.broken, self.peak = [], {}, 0
        self.may_load = threading.Event()
        self.may_load.set()
        self.plugins = {
            "shelf": plugin(gateway_backend=lambda: Backend("shelf", self.Options, self._load))
        }

    def _load(self, settings, _):
        self.may_load.wait(20)
        weights = threading.Event()
        self.weights = weakref.ref(weights)
        if error := self.broken.get(settings.source):
            raise error
        self.runners.append(runner := ScriptedRunner(delay=0.002))
        runner.name = settings.source
        self.peak = max(self.peak, len(self.held))
        return runner

    @property
    def held(self):
        return {runner.name for runner in self.runners if not runner.closed}

    def serving(self, server=(), **models):
        return running(self._config(server, models), self.plugins)

    def run(self, test, server=(), **models):
        """Without HTTP. The route "all" has every model."""
        routing = {"routing": {"routes": {"all": [list(models)]}}}
        gateway = make_gateway(self._config(server, models) | {"plugins": routing}, self.plugins)

        async def run():
            async with gateway.serving(), asyncio.timeout(5):
                await test(gateway, *gateway.models)

        asyncio.run(run())

    def _config(self, server, models):
        models = {name: {"source": name, "backend": "shelf", **own} for name, own in models.items()}
        return {"models": models, "server": dict(server)}


@pytest.fixture
def shelf(monkeypatch):
    # Collecting garbage is slow in a process that has imported torch.
    monkeypatch.setattr("gateway.models.pool.return_memory", lambda: None)
    return Shelf()


def states(client):
    return {each["id"]: each["state"] for each in client.http.get("/admin/models").json()["data"]}


def test_a_lazy_model_loads_once_for_all_who_wait_and_holds_up_nobody_else(shelf):
    with shelf.serving(a={}, b={"lazy": True}) as client, ThreadPoolExecutor() as pool:
        assert [each.id for each in client.sdk.models.list()] == ["a", "b"]
        assert states(client) == {"a": "loaded", "b": "unloaded"}
        shelf.may_load.clear()
        with pytest.raises(httpx.ReadTimeout):
            client.http.post(COMPLETIONS, json={"model": "b", **GO}, timeout=0.05)
        waiting = [pool.submit(client.reply, model="b", **GO) for _ in range(3)]
        client.reply(model="a", **GO)
        wait_until(lambda: states(client)["b"] == "loading")
        shelf.may_load.set()
        assert [each.result()["model"] for each in waiting] == ["b"] * 3
    assert ([each.name for each in shelf.runners], shelf.held) == (["a", "b"], set())


def test_an_idle_model_is_unloaded_and_comes_back(shelf):
    with shelf.serving(a={"idle_seconds": 0.05}) as client:
        for _ in range(2):
            assert client.choice(prompt="Go", max_tokens=60)["finish_reason"] == "length"
            wait_until(lambda: not shelf.held)


def test_the_least_recently_used_makes_room_and_cuts_off_no_request(shelf):
    lazy = {name: {"lazy": True} for name in "abc"}
    with shelf.serving({"max_lazy_models": 2}, kept={}, **lazy) as client:
        for name in "abac":
            client.reply(model=name, **GO)
        assert shelf.held == {"kept", "a", "c"}
        with ThreadPoolExecutor(9) as pool:
            list(pool.map(lambda name: client.reply(model=name, prompt=["a", "b"]), "abc" * 8))
    assert shelf.peak == 3


def test_a_batch_on_a_route_does_not_wait_for_room_that_it_holds(shelf):
    async def test(gateway, *_):
        async with AsyncExitStack() as stack:

            def start(name):
                generation = Generation("Go", name, request_id="batch")
                return stack.enter_async_context(gateway.generate(generation))

            replies = await run_all(map(start, ["all"] * 3))
            assert {reply.model.name for reply in replies} == {"a"}
            with pytest.raises(GatewayError, match="max_lazy_models"):
                await start("b")

    shelf.run(test, {"max_lazy_models": 1}, a=LAZY, b=LAZY)


def test_a_plugin_may_use_the_model_until_it_leaves_the_reply(shelf):
    async def test(gateway, a, b):
        async with gateway.generate(Generation((1,), "a", Sampling(max_tokens=1))) as reply:
            assert [event async for event in reply.events]
            waiting = asyncio.create_task(gateway.load(b))
            await asyncio.sleep(0.1)
            assert reply.model.encode("a") == [97]
        await waiting

    shelf.run(test, {"max_lazy_models": 1}, a=LAZY, b=LAZY)


def test_waiting_for_room_holds_up_no_other_load_and_takes_any_room(shelf):
    async def test(gateway, kept, a, b, c):
        async with gateway.generate(Generation("Go", "a")):
            async with gateway.generate(Generation("Go", "b")):
                waiting = asyncio.create_task(gateway.load(c))
                await asyncio.sleep(0.001)
                await gateway.load(kept)
            await gateway.unload(b)
            await waiting

    shelf.run(test, {"max_lazy_models": 2}, kept={}, a=LAZY, b=LAZY, c=LAZY)


@pytest.mark.parametrize("has_begun", [False, True])
def test_unloading_ends_work_that_is_in_another_process(shelf, has_begun):
    waiting = asyncio.Event()

    async def silence():
        waiting.set()
        yield await asyncio.Event().wait()

    @asynccontextmanager
    async def elsewhere(*_):
        yield silence() if has_begun else await anext(silence())

    async def test(gateway, a):
        async def read():
            async with gateway.generate(Generation("Go")) as reply:
                await anext(reply.events)

        await gateway.start()
        a.generator.generate, reading = elsewhere, asyncio.create_task(read())
        await waiting.wait()
        await gateway.unload(a)
        with pytest.raises(GatewayError, match="shutting down"):
            await reading

    shelf.run(test, {"drain_seconds": 0}, a={})


@pytest.mark.parametrize("error", [MemoryError, SystemExit, BaseException])
def test_a_load_that_fails_in_any_way_keeps_no_memory(shelf, error):
    async def test(gateway, a, _):
        await gateway.start()
        assert (a.state, shelf.weights()) == ("failed", None)

    shelf.broken["a"] = error()
    shelf.run(test, a={}, b=LAZY)


def test_readiness_waits_for_no_slow_check_and_survives_a_broken_one(shelf):
    async def test(gateway, slow, broken, well):
        await gateway.start()
        slow.generator.healthy, broken.generator.healthy = asyncio.Event().wait, None
        assert await _any_can_serve([slow, broken, well])
        assert not await _any_can_serve([broken])

    shelf.run(test, slow={}, broken={}, well={})


def test_a_request_is_drained_even_if_start_up_is_not_over(shelf):
    async def test(gateway, _):
        async with gateway.generate(Generation("Go")):
            stopping = asyncio.create_task(Server(gateway).shutdown())
            assert not (await asyncio.wait([stopping], timeout=0.001))[0]
            stopping.cancel()

    shelf.run(test, a={})


def test_unloading_drains_a_stream_or_ends_it_with_an_error(shelf):
    with shelf.serving({"drain_seconds": 0.4}, a={}) as client, ThreadPoolExecutor() as pool:
        streams = [pool.submit(client.frames, prompt="Go", max_tokens=each) for each in (30, 8000)]
        wait_until(lambda: client.gateway.models[0].load == 2)
        assert client.http.post("/admin/models/a/unload").json()["state"] == "unloaded"
        short, long = (each.result()[-1] for each in streams)
        assert (short, json.loads(long[6:])["error"]["code"]) == ("data: [DONE]", "shutting_down")
        assert not shelf.held
        client.reply(**GO)


@pytest.mark.parametrize("error", [StartupError("no /secret/file"), KeyError("/secret/file")])
def test_a_model_that_fails_to_load_fails_its_own_requests_and_recovers(shelf, error, caplog):
    shelf.broken["b"] = error
    with shelf.serving(a={}, b={}) as client:
        assert states(client) == {"a": "loaded", "b": "failed"}
        assert "/secret/file" in caplog.text
        client.reply(model="a", **GO)
        refusal = client.error(503, model="b", **GO)
        assert (refusal["code"], "secret" in refusal["message"]) == ("model_unavailable", False)
        assert "secret" in error_in(client.http.post("/admin/models/b/load"), 503)["message"]
        assert client.http.get("/ready").is_success
        shelf.broken["a"] = error
        client.http.post("/admin/models/a/unload")
        client.error(503, model="a", **GO)
        assert (client.http.get("/ready").status_code, client.http.get("/health").status_code) == (
            503,
            200,
        )
        shelf.broken.clear()
        client.reply(model="b", **GO)
        assert client.http.get("/ready").is_success
    shelf.broken = dict.fromkeys("ab", error)
    with pytest.raises(type(error)), shelf.serving(a={}, b={}):
        pass


def test_it_is_live_and_not_ready_while_it_starts(shelf):
    shelf.may_load.clear()
    gateway = make_gateway({"models": {"a": {"source": "a", "backend": "shelf"}}}, shelf.plugins)
    with starting(gateway) as client:
        assert client.http.get("/health").is_success
        assert error_in(client.http.get("/ready"), 503)["code"] == "starting"
    shelf.may_load.set()
    wait_until(lambda: shelf.runners and not shelf.held)


def test_sigterm_lets_a_stream_finish_and_takes_no_more(tmp_path):
    config = {"models": {"m": {"source": "m", "backend": "slow"}}, "server": {"log_format": "json"}}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(config | {"plugins": SLOW_BACKEND}))
    with (
        gateway_process("--config", tmp_path / "a.yaml") as process,
        closing(Client(process.url)) as client,
    ):
        with client.http.stream(
            "POST", COMPLETIONS, json=GO | {"max_tokens": 100, "stream": True}
        ) as stream:
            process.popen.send_signal(signal.SIGTERM)
            wait_until(lambda: client.http.get("/ready").status_code == 503)
            assert client.http.get("/health").is_success
            assert client.error(503, **GO)["code"] == "shutting_down"
            assert stream.read().endswith(b"data: [DONE]\n\n")
        assert process.popen.wait() == 0
        entries = list(map(json.loads, process.log.read_text().splitlines()))
    [entry] = (each for each in entries if each.get("request_id") == stream.headers["x-request-id"])
    assert (entry["status"], entry["completion_tokens"], entry["level"]) == (200, 100, "INFO")


def memory_over_cycles(tmp_path, backend, cycles):
    """Resident memory with the model, and without it."""
    models = {"m": {"source": SMOL, "backend": backend}}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump({"models": models}))
    with (
        gateway_process("--config", tmp_path / "a.yaml") as process,
        closing(Client(process.url)) as client,
    ):
        for _ in range(cycles):
            client.reply(**GO)
            loaded = process.memory()
            client.http.post("/admin/models/m/unload").raise_for_status()
            yield loaded, process.memory()


@pytest.mark.slow
def test_unloading_returns_the_memory(tmp_path):
    size, found = 2 * 135e6, list(memory_over_cycles(tmp_path, "llama_cpp", 3))
    assert min(loaded - unloaded for loaded, unloaded in found) > size
    assert found[-1][1] - found[0][1] < size / 10


def test_a_failed_model_is_tried_again_with_no_request(shelf, monkeypatch):
    monkeypatch.setattr("gateway.core.SECONDS_BETWEEN_TRIES", 0.02)
    shelf.broken["b"] = StartupError("Not yet.")
    with shelf.serving(a={}, b={}):
        shelf.broken.clear()
        wait_until(lambda: shelf.held == {"a", "b"})

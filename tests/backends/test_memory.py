"""A model that cannot fit is refused with what would, and lazy models make room for each other."""

import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import Generation, StartupError, hookimpl
from gateway.models import budget
from gateway.testing.serving import make_gateway
from gateway.utils.free_memory import HostMemory
from gateway_common import footprint
from gateway_llama_cpp.runner import LlamaRunner
from tests.support.checkpoints import byte_tokenizer, edit_json, save_checkpoint
from tests.support.gguf_files import convert
from tests.support.hub import mock_hub
from tests.support.process import COMMAND
from tests.support.server import BACKENDS, float32, running

MB = 10**6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """In float32 its weights take 15 MB, and each token of its KV cache 4 kB."""
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_key_value_heads": 4}
    return save_checkpoint(
        tmp_path_factory.mktemp("m"), byte_tokenizer(), max_position_embeddings=8192, **sizes
    )


def refusal(monkeypatch, free, model):
    monkeypatch.setattr(budget, "host_memory", lambda: HostMemory(10**10, free, free))
    try:
        with make_gateway({"models": {"m": model}}, {}).models[0].plan.open():
            return None
    except StartupError as error:
        return str(error)


@pytest.mark.parametrize("backend", BACKENDS)
def test_what_a_refusal_suggests_does_fit(folder, monkeypatch, backend):
    model = float32(folder, backend)
    weights = (folder / "model.safetensors").stat().st_size
    message = refusal(monkeypatch, 18 * MB, model)
    needed = float(re.search(r"it needs ([\d.]+) MB of memory, and 18.0 MB is free", message)[1])
    assert weights + 2048 * 2048 <= needed * MB * 1.01 <= 1.02 * (weights + 2048 * 4096)
    context = int(re.search(r"--context (\d+)", message)[1])
    quantization = re.search(r"--quantization (\w+)", message)[1]
    assert not refusal(monkeypatch, 18 * MB, model | {"context_length": context})
    assert refusal(monkeypatch, 18 * MB, model | {"context_length": 4 * context})
    assert not refusal(monkeypatch, 18 * MB, model | {"options": {"quantization": quantization}})
    assert "--context 8192" in refusal(monkeypatch, 1000 * MB, model | {"context_length": 10**8})
    assert "Choose a smaller model" in refusal(monkeypatch, MB, model)
    assert not refusal(monkeypatch, MB, model | {"check_memory": False})


def test_a_gguf_is_refused_by_its_header_and_a_client_is_told(folder, monkeypatch):
    monkeypatch.setattr(budget, "host_memory", lambda: HostMemory(10**10, 20 * MB, 20 * MB))
    model = {"source": str(convert(folder, quantization="f32")), "lazy": True}
    with running({"models": {"m": model | {"context_length": 8192}}}) as client:
        assert "A context of 2048 tokens would fit" in client.error(503, prompt="Go")["message"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_refusal_comes_before_the_download(toy, tmp_path, backend):
    files = {it.name: it.read_bytes() for it in toy().iterdir()}
    (config := tmp_path / "config.json").write_bytes(files["config.json"])
    edit_json(config, intermediate_size=10**12)
    files["config.json"] = config.read_bytes()
    claims = {"model.safetensors": 10**15}
    with mock_hub({"huge": files}, tmp_path / "hub", claims=claims) as env:
        command = [*COMMAND, "someone/huge", "--port", "0", "--backend", backend]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert re.search(r"it needs \d{6,}\.\d GB of memory", result.stderr)
    assert not list(tmp_path.glob("hub/**/model.safetensors"))


def with_room_for_two(monkeypatch, folder, plugins=None):
    def memory():
        lives = (it.lifecycle for it in gateways[0].models)
        free = (110 - 40 * sum(it.has_loaded and it.takes_room for it in lives)) * MB
        return HostMemory(10**10, free, free)

    monkeypatch.setattr(footprint, "WORKING_BYTES", 10 * MB)
    monkeypatch.setattr(budget, "host_memory", memory)
    model, gateways = float32(folder, "llama_cpp") | {"lazy": True}, []
    return running({"models": dict.fromkeys("abc", model)}, plugins), gateways


def test_the_model_that_was_used_longest_ago_leaves_when_the_room_is_needed(folder, monkeypatch):
    server, gateways = with_room_for_two(monkeypatch, folder)
    with server as client:
        gateways.append(client.gateway)

        def ask(name):
            return client.text(model=name, prompt="Go", temperature=0, ignore_eos=True)

        for name, loaded in zip("abacb", ["a", "ab", "ab", "ac", "bc"], strict=True):
            expected = ask(name)
            assert (
                "".join(it.name for it in client.gateway.models if it.state == "loaded") == loaded
            )
        with ThreadPoolExecutor(9) as threads:
            assert list(threads.map(ask, "abc" * 6)) == [expected] * 18


def test_a_model_that_is_slow_to_leave_is_waited_for(folder, monkeypatch):
    close = LlamaRunner.close
    server, gateways = with_room_for_two(monkeypatch, folder)
    with server as client, monkeypatch.context() as patch:
        gateways.append(client.gateway)
        patch.setattr(LlamaRunner, "close", lambda runner: time.sleep(1.5) or close(runner))
        for name in "abc":
            client.reply(model=name, prompt="Go", max_tokens=1)
        assert [it.state for it in client.gateway.models] == ["unloaded", "loaded", "loaded"]


def test_a_model_does_not_wait_for_the_room_of_one_that_is_asking_it(folder, monkeypatch):
    class Asking:
        @hookimpl
        async def gateway_prepare(self, generation):
            if after := {"a": "b", "b": "c"}.get(generation.model):
                async with gateways[0].generate(
                    Generation("Go", after, generation.sampling)
                ) as reply:
                    assert [event async for event in reply.events]

    server, gateways = with_room_for_two(monkeypatch, folder, {"asking": Asking()})
    with server as client:
        gateways.append(client.gateway)
        assert client.reply(model="a", prompt="Go", max_tokens=2)

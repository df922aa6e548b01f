"""On a real cluster, on this machine's loopback."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import yaml

from tests.support.agents import LAMP, gist
from tests.support.plugins import SLOW_BACKEND
from tests.support.process import on_local_ray
from tests.support.server import COMPLETIONS, Client, text_of, user, wait_until

SEEDED = {"prompt": "Go", "seed": 1, "max_tokens": 12}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder, steps = tmp_path_factory.mktemp("folder"), tmp_path_factory.mktemp("steps")
    model = {"source": "m", "backend": "slow", "options": {"folder": str(steps)}}
    config = {"models": {"m": model | {"replicas": {"min": 2, "max": 2, "cpus": 0}}}}
    config |= {"server": {"api_keys": ["a", "b"]}, "plugins": SLOW_BACKEND}
    (folder / "a.yaml").write_text(yaml.safe_dump(config))
    with (
        on_local_ray("--config", folder / "a.yaml") as process,
        closing(Client(process.url).with_key("a")) as client,
    ):
        client.steps = lambda: {int(file.name): file.stat().st_size for file in steps.iterdir()}
        yield client
    assert process.popen.returncode == 0


def the_api_is_the_same(fleet, local):
    calling = {"messages": user("Go"), "tools": [LAMP], "tool_choice": "required", "seed": 1}
    calling["parallel_tool_calls"] = False
    assert gist(fleet.choice(**calling)) == gist(local.choice(**calling))
    request = SEEDED | {"n": 2, "use_beam_search": True, "echo": True, "logprobs": 1}
    assert fleet.reply(**request)["choices"] == local.reply(**request)["choices"]
    assert text_of(fleet.chunks(**SEEDED)) == local.text(**SEEDED)
    assert fleet.error(prompt=[999], stream=True) == local.error(prompt=[999], stream=True)
    tokenized = (each.http.post("/tokenize", json=calling).json() for each in (fleet, local))
    assert next(tokenized) == next(tokenized)
    assert (
        'gateway_completion_tokens_total{backend="slow",model="m"}'
        in fleet.http.get("/metrics").text
    )


def a_disconnect_stops_the_replica(fleet):
    endless = SEEDED | {"max_tokens": 8000, "stream": True}
    with fleet.http.stream("POST", COMPLETIONS, json=endless) as stream:
        next(stream.iter_lines())

    def is_still():
        before = fleet.steps()
        time.sleep(0.2)
        return fleet.steps() == before

    wait_until(is_still)


def a_killed_replica_fails_only_the_streams_that_it_had_begun(fleet, local):
    request = SEEDED | {"max_tokens": 40}
    expected, before = local.text(**request), fleet.steps()

    def ask(number):
        if number % 2:
            return fleet.text(**request)
        *chunks, last = (frame[6:] for frame in fleet.frames(**request))
        return (
            text_of(map(json.loads, chunks))
            if last == "[DONE]"
            else json.loads(last)["error"]["code"]
        )

    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(ask, range(32))
        wait_until(
            lambda: sum(now > before.get(pid, 0) + 10 for pid, now in fleet.steps().items()) == 2
        )
        os.kill(next(iter(fleet.steps())), signal.SIGKILL)
        replies = list(replies)
    assert set(replies[1::2]) == {expected}
    assert set(replies[::2]) <= {expected, "replica_failed"}
    assert replies.count("replica_failed") <= 8
    wait_until(lambda: fleet.reply(**SEEDED) and len(fleet.steps()) == 3, 60)


def test_two_replicas_behind_one_api(fleet, serve):
    """One test, so that one worker starts a cluster."""
    local = serve()
    the_api_is_the_same(fleet, local)
    a_disconnect_stops_the_replica(fleet)
    a_killed_replica_fails_only_the_streams_that_it_had_begun(fleet, local)

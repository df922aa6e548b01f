"""On a real cluster, on this machine's loopback."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest
import yaml

from tests.support.plugins import SLOW_BACKEND
from tests.support.process import gateway_process, has_ended, on_local_ray
from tests.support.replicas import SEEDED, the_api_is_the_same
from tests.support.responses import whole
from tests.support.server import COMPLETIONS, Client, text_of, user, wait_until, wait_until_still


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
        client.process = process
        yield client
    assert process.popen.returncode == 0


def a_disconnect_stops_the_replica(fleet):
    endless = SEEDED | {"max_tokens": 8000, "stream": True}
    with fleet.http.stream("POST", COMPLETIONS, json=endless) as stream:
        next(stream.iter_lines())
    wait_until_still(fleet.steps, 0.2)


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


def it_is_not_ready_while_it_has_no_replica(fleet):
    for pid in fleet.steps():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    for status in (503, 200):
        wait_until(lambda wanted=status: fleet.http.get("/ready").status_code == wanted, 60)


def a_stored_response_goes_on_at_any_replica(fleet):
    response = whole(fleet, max_output_tokens=2)
    for _ in range(3):
        total = response["usage"]["total_tokens"]
        response = whole(fleet, max_output_tokens=2, previous_response_id=response["id"])
        assert response["usage"]["input_tokens"] > total


def a_conversation_returns_to_its_replica(fleet):
    chats = [user(f"{number} " * 50) for number in range(5)]
    for turn in range(4):
        for chat in chats:
            usage = fleet.reply(messages=chat, max_tokens=1)["usage"]
            fresh = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
            assert not turn or fresh < 30
            chat += [{"role": "assistant", "content": "Hm."}, *user("And?")]


def other_fronts_leave_it_alone_and_a_killed_ones_replicas_are_deleted(fleet, folder):
    children = psutil.Process(fleet.process.popen.pid).children()
    [raylet] = (each.cmdline() for each in children if each.name() == "raylet")
    [address] = (each.partition("=")[2] for each in raylet if each.startswith("--gcs-address="))

    def front(**settings):
        model = {"source": "m", "backend": "slow", "replicas": {"cpus": 0}, **settings}
        (folder / "a.yaml").write_text(
            json.dumps({"models": {"m": model}, "plugins": SLOW_BACKEND})
        )
        env = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        return gateway_process("--config", folder / "a.yaml", "--ray", address, env=env)

    (steps := folder / "steps").mkdir()
    with front(options={"folder": str(steps)}) as killed, closing(Client(killed.url)) as client:
        client.reply(**SEEDED)
        killed.popen.kill()
    [orphan] = (psutil.Process(int(file.name)) for file in steps.iterdir())
    with front(lazy=True):
        wait_until(lambda: has_ended(orphan))
    fleet.reply(**SEEDED)


def test_two_replicas_behind_one_api(fleet, serve, tmp_path):
    """One test, so that one worker starts a cluster."""
    local = serve()
    the_api_is_the_same(fleet, local)
    a_conversation_returns_to_its_replica(fleet)
    a_stored_response_goes_on_at_any_replica(fleet)
    a_disconnect_stops_the_replica(fleet)
    a_killed_replica_fails_only_the_streams_that_it_had_begun(fleet, local)
    it_is_not_ready_while_it_has_no_replica(fleet)
    other_fronts_leave_it_alone_and_a_killed_ones_replicas_are_deleted(fleet, tmp_path)

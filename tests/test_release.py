"""The release's replies stay as they were, and its plugins and backends run on today's core."""

import json
import random
import subprocess
from contextlib import ExitStack, closing

import httpx
import pytest

from tests.support.agents import LAMP, THINKER
from tests.support.pages import ROOT
from tests.support.plugins import SLOW_BACKEND
from tests.support.process import gateway_process
from tests.support.release import RELEASE, environment_for, export_release, require_history
from tests.support.schemas import record, response_format
from tests.support.server import BACKENDS, Client, float32, user

SCHEMA = record(a={"enum": ["x", "yy"]}, b={"type": "integer", "minimum": 1, "maximum": 99})
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.6},
    {"top_p": 0.8},
    {"top_k": 7},
    {"min_p": 0.1},
    {"repetition_penalty": 1.4},
    {"presence_penalty": 0.5, "frequency_penalty": 0.3},
    {"logit_bias": {"97": 4, "98": -3, "257": 52}},
    {"min_tokens": 21},
    {"stop": ["ab", "z"]},
    {"n": 2, "best_of": 3},
    {"n": 2, "use_beam_search": True},
    response_format(SCHEMA),
]
COMPLETION_OPTIONS = [{"logprobs": 3}, {"echo": True}]
CHAT_OPTIONS = [
    {"logprobs": True, "top_logprobs": 2},
    {"tools": [LAMP], "tool_choice": "required"},
    {"tools": [LAMP]},
    {"reasoning_effort": "none"},
]


def requests(count):
    chance = random.Random(0)
    for seed in range(count):
        text = "".join(chance.choices("abc ", k=chance.randint(1, 30)))
        is_chat = chance.random() < 0.4
        body = {"messages": user(text)} if is_chat else {"prompt": text}
        for options in OPTIONS + (CHAT_OPTIONS if is_chat else COMPLETION_OPTIONS):
            body |= options if chance.random() < 0.25 else {}
        yield body | {"seed": seed, "max_tokens": 24}


def outcome(client, body):
    reply = client.post(body).json()
    for choice in reply.get("choices", ()):
        for call in choice.get("message", {}).get("tool_calls", ()):
            del call["id"]
    return reply.get("error") or (reply["choices"], reply["usage"])


@pytest.fixture(autouse=True)
def _needs_history():
    require_history()


@pytest.fixture
def compare(tmp_path):
    core, *extensions = export_release(tmp_path)

    def compare(models, count):
        usual = {"deterministic": True, "chat_template": THINKER}
        models = {name: model | usual for name, model in models.items()}
        (config := tmp_path / "a.yaml").write_text(
            json.dumps({"models": models, "plugins": SLOW_BACKEND})
        )
        with ExitStack() as stack:
            clients = []
            for packages in ([core, *extensions], extensions, []):
                env = environment_for(packages)
                server = stack.enter_context(gateway_process("--config", config, env=env))
                clients.append(stack.enter_context(closing(Client(server.url))))
            served = 0
            for body in (each | {"model": name} for name in models for each in requests(count)):
                released, mixed, current = (outcome(client, body) for client in clients)
                assert mixed == released, body
                assert current == released, body
                served += isinstance(released, tuple)
            assert served > 0.9 * count * len(models)

    return compare


@pytest.mark.slow
def test_scripted_replies_equal_the_releases_to_the_bit(compare):
    compare({"scripted": {"source": "m", "backend": "slow", "options": {"delay": 0}}}, 120)


def test_float32_replies_equal_the_releases_on_both_local_backends(compare, toy):
    # The last bits depend on how many drafts a pass has, which each release chooses in its own way.
    undrafted = {"defaults": {"prompt_lookup": False}}
    compare({each: float32(toy(), each, threads=1) | undrafted for each in BACKENDS}, 40)


@pytest.mark.slow
@pytest.mark.parametrize("front_is_released", [True, False])
def test_the_release_and_todays_gateway_read_each_others_tokens(tmp_path, front_is_released):
    releases = environment_for(export_release(tmp_path)), None
    front_env, behind_env = releases if front_is_released else reversed(releases)
    models = {"m": {"source": "m", "backend": "slow", "options": {"delay": 0}}}
    (config := tmp_path / "a.yaml").write_text(
        json.dumps({"models": models, "plugins": SLOW_BACKEND})
    )
    wanted = {"logprobs": 2, "prompt": True}
    body = {"prompt_token_ids": [195, 169], "seed": 1, "token_events": wanted}
    with (
        gateway_process("--config", config, env=behind_env) as behind,
        gateway_process(f"{behind.url}/v1", env=front_env) as front,
    ):
        direct, passed_on = (httpx.post(f"{it.url}/generate", json=body) for it in (behind, front))
        assert len(direct.json()["token_events"]) == 16
        assert passed_on.json() == direct.json()
        today = (behind if front_is_released else front).url
        first, later = (
            httpx.post(f"{today}/generate", json=body | {"token_events": wanted | {"version": it}})
            for it in (1, 2)
        )
        assert first.json() == direct.json()
        assert later.json()["error"]["message"] == "token_events.version: should be 1."


def test_the_releases_list_of_public_names_has_only_grown():
    path = "tests/data/public-api.txt"
    released = subprocess.check_output(["git", "show", f"{RELEASE}:{path}"], cwd=ROOT)
    assert set(released.splitlines()) <= set((ROOT / path).read_bytes().splitlines())

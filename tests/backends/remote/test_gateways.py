"""In front of a second gateway: as such, and as a server that has only top logprobs."""

import random

import pytest

from gateway import LogitsProcessor
from gateway.testing import check
from gateway.testing.scripted import END
from tests.support.engines import in_front_of, serving, way
from tests.support.plugins import plugin
from tests.support.reference import SMOL
from tests.support.server import float32, running, user

BEAMS = {"use_beam_search": True}


@pytest.fixture(scope="module")
def behind(toy):
    config = {"server": {"unknown_fields": "ignore"}}
    with serving(float32(toy(), "torch"), **config) as client:
        yield client


@pytest.fixture(scope="module")
def stepping(behind, toy):
    with in_front_of(f"{behind.url}/v1", profile="vllm", tokenizer=str(toy())) as client:
        yield client


def assert_same_beams(found, expected):
    def score(choice):
        return pytest.approx(choice["beam_score"], abs=1e-3)

    assert found["choices"] == [each | {"beam_score": score(each)} for each in expected["choices"]]
    assert found["usage"]["total_tokens"] == expected["usage"]["total_tokens"]


def test_it_passes_the_conformance_suite(behind):
    report = check(f"{behind.url}/v1", tolerance=0.01)
    assert {result.outcome for result in report.results} == {"pass"}, report


@pytest.mark.parametrize(
    "request_",
    [
        {"messages": user("Hi"), "logprobs": True, "top_logprobs": 2, "n": 2, "seed": 1},
        {"messages": user("Hi"), "continue_final_message": True, "echo": True, "seed": 1},
        {"prompt": ["a", "é"], "echo": True, "logprobs": 0, "max_tokens": 0},
        {"prompt": [1, 2], "echo": True, "n": 1, "best_of": 3, "seed": 2, "min_p": 0.1},
        {"prompt": "", "prompt_embeds": [[60, 5]], "temperature": 0},
        {"prompt": "Go", "guided_choice": ["a", "b"], "n": 4, **BEAMS},
    ],
    ids=range(6),
)
def test_a_gateway_in_between_changes_nothing(serve, request_):
    behind = serve()
    request = {"max_tokens": 8} | request_
    with in_front_of(f"{behind.url}/v1") as client:
        assert way(client.post(request)) == "native"
        behind.reply(**request)
        found, expected = client.reply(**request), behind.reply(**request)
    assert (found["choices"], found["usage"]) == (expected["choices"], expected["usage"])


def test_beams_over_top_logprobs_equal_local_beams_on_a_real_model(both):
    request = {"messages": user("Name a fruit."), "n": 3, "max_tokens": 5, **BEAMS}
    options = {"profile": "generic", "model": "llama_cpp", "top_logprobs": 20, "tokenizer": SMOL}
    with in_front_of(f"{both.url}/v1", **options) as client:
        response = client.post(request)
    assert response.headers["x-gateway-path"] == "remote/stepped"
    assert_same_beams(response.json(), both.reply(model="llama_cpp", **request))


def test_beams_with_any_settings_equal_local_beams_or_are_refused(stepping, behind):
    served = 0
    for seed in range(20):
        chance = random.Random(seed)
        request = {"prompt": f"Go {seed}", "n": chance.randint(1, 4), "max_tokens": 6, **BEAMS}
        extras = {
            "stop": list("abcdefgh"),
            "stop_token_ids": chance.sample(range(256), 12),
            "min_tokens": 3,
            "presence_penalty": chance.choice([1.5, -0.1]),
            "repetition_penalty": 1.3,
            "logit_bias": {END: chance.choice([-100, 0.1, 4])},
        }
        request |= dict(chance.sample(list(extras.items()), 2))
        if (response := stepping.post(request)).is_success:
            served += 1
            assert_same_beams(response.json(), behind.reply(**request))
        else:
            assert response.json()["error"]["code"] == "unsupported_parameter"
    assert served >= 12


def test_a_width_that_the_top_logprobs_cannot_serve_is_refused(stepping):
    error = stepping.error(prompt="Go", n=20, stream=True, **BEAMS)
    assert error["param"] == "n"
    assert "needs the 21 likeliest tokens at each step, and the server reports 20" in str(error)


def test_a_processor_that_the_server_lacks_is_refused_and_not_ignored(behind):
    plugins = {"mine": plugin(gateway_logits_processor=lambda: LogitsProcessor())}
    with running({"models": {"m": {"source": f"{behind.url}/v1"}}}, plugins) as client:
        assert "'remote' cannot honour" in client.error(prompt="Go")["message"]


@pytest.mark.slow
def test_another_tokenizer_than_the_servers_is_an_error(serve):
    behind = serve(plugins={"beam_search": False})
    with in_front_of(f"{behind.url}/v1", tokenizer=SMOL) as client:
        assert "another tokenizer" in client.error(502, prompt=[5], n=2, **BEAMS)["message"]


def test_a_value_that_asks_for_nothing_overrides_the_servers_default(serve):
    behind = serve(
        model={"defaults": {"stop": list("abcdefghij"), "frequency_penalty": -2, "n": 2}}
    )
    request = {"prompt": "Go", "temperature": 0, "stop": []}
    with in_front_of(f"{behind.url}/v1") as client:
        assert client.text(**request) == serve().text(**request)


@pytest.mark.parametrize(("fields", "path"), [({}, "native"), ({"n": 2, **BEAMS}, "stepped")])
def test_each_plugin_prepares_a_request_once_whichever_way_it_goes(both, fields, path):
    early, late = [], []
    plugins = {
        "early": plugin(gateway_prepare=lambda generation: early.append(generation)),
        "late": plugin(gateway_prepare=lambda renders_here: late.append(renders_here)),
    }
    options = {"profile": "generic", "model": "llama_cpp", "top_logprobs": 20, "tokenizer": SMOL}
    model = {"source": f"{both.url}/v1", "options": options}
    with running({"models": {"m": model}}, plugins) as client:
        response = client.post(
            {"messages": user("Hi"), "max_tokens": 2, "logprobs": True, **fields}
        )
    assert way(response) == path
    assert len(response.json()["choices"][0]["logprobs"]["content"]) == 2
    assert (len(early), late) == (1, [path == "stepped"])

"""`/generate`, `/chat` and `/abort_request`."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from gateway import StartupError
from gateway.testing.scripted import BOS, END, TOKENIZER, ScriptedRunner, saying
from tests.support.engines import in_front_of, serving
from tests.support.plugins import plugin
from tests.support.reference import Reference
from tests.support.server import BACKENDS, error_in, float32, user, wait_until
from tests.support.upstream import mock_upstream

IDS = list(b"The lamp is on")
ENDLESS = {"prompt_token_ids": [5], "max_tokens": 8000, "trace_id": "call-7"}


@pytest.fixture(scope="module", params=BACKENDS)
def client(request, toy):
    with serving(float32(toy(), request.param) | {"placeholder_token": "<s>"}) as client:
        client.reference = Reference(toy())
        yield client


def post(client, path="/generate", key=None, **body):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    # Not httpx's own encoder, which refuses NaN.
    return client.http.post(path, content=json.dumps(body), headers=headers)


def ask(client, path="/generate", **body):
    response = post(client, path, **body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    *frames, rest = response.content.split(b"\0")
    assert not rest
    return list(map(json.loads, frames))


@contextmanager
def begun(client, key=None, **body):
    """Yields a request's future once the model is at work on it."""
    load = client.gateway.models[0].load
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(ask, client, key=key, **body)
        wait_until(lambda: client.gateway.models[0].load > load)
        yield reply


@pytest.mark.parametrize("shape", [(-1,), (len(IDS), 64), (1, len(IDS), 64)], ids=str)
def test_a_models_own_rows_give_the_tokens_of_their_ids(client, shape):
    rows = client.reference.embed(IDS).reshape(shape).tolist()
    expected = client.reference.greedy(IDS, 20, min_new_tokens=10)
    # All that a speech pipeline sends. The ids only count the rows.
    request = {"prompt_token_ids": [0] * len(IDS), "prompt_embeds": rows, "top_k": 1}
    request |= {"max_tokens": 20, "min_tokens": 10, "stop": ["<audio_eos>"], "trace_id": None}
    whole, frames = ask(client, **request, stream=False), ask(client, **request, stream=True)
    assert whole == ask(client, prompt_token_ids=IDS, top_k=1, max_tokens=20, min_tokens=10)
    assert (whole["token_ids"], whole["text"]) == (expected, client.reference.decode(expected))
    assert [token for frame in frames for token in frame["token_ids"]] == expected
    assert [frame["finish_reason"] for frame in frames[-2:]] == [None, "length"]


@pytest.mark.parametrize("seed", range(6))
def test_rows_fill_any_placeholders(client, seed):
    chance = random.Random(seed)
    ids = chance.choices(range(256), k=12)
    places = sorted(chance.sample(range(12), chance.randint(1, 11)))
    request = {"temperature": 0, "max_tokens": 6}
    request["prompt_token_ids"] = [BOS if at in places else id for at, id in enumerate(ids)]
    request["prompt_embeds"] = client.reference.embed([ids[at] for at in places]).tolist()
    assert ask(client, **request)["token_ids"] == client.reference.greedy(ids, 6)


@pytest.mark.parametrize(
    ("ids", "rows", "words"),
    [
        ([1, 2], np.ones((2, 48)), "have 48 values, and this model's have 64"),
        ([1, 2], np.ones(100), "100 values do not make rows of this model's 64"),
        ([1, BOS, 3], np.ones((2, 64)), "2 rows for 3 ids, and 1 placeholders"),
        ([1, 2], np.ones((2, 2, 64)), "a batch of 2"),
        ([1, 2], [[0] * 64, [0] * 63], "row 1 has 63 values where row 0 has 64"),
        ([1, 2], [0] * 70 + [np.nan] + [0] * 57, "value 6 of row 1 is nan"),
        ([1], [[0, -np.inf] + [0] * 62], "value 1 of row 0 is -inf"),
        ([999, BOS], np.ones((1, 64)), "prompt_token_ids: there is no token 999"),
    ],
    ids=range(8),
)
def test_wrong_rows_are_refused_with_both_numbers(client, ids, rows, words):
    rows = rows.tolist() if isinstance(rows, np.ndarray) else rows
    response = post(client, prompt_token_ids=ids, prompt_embeds=rows, stream=True)
    assert words in error_in(response, 400)["message"]


def test_a_placeholder_that_is_no_token_stops_start_up(serve):
    with pytest.raises(StartupError, match="placeholder_token: the model has no token '<audio>'"):
        serve(model={"placeholder_token": "<audio>"})


def test_a_stop_may_be_a_special_token_and_waits_for_min_tokens(client):
    request = {"prompt_token_ids": IDS, "stop": ["<s>"], "logit_bias": {BOS: 100}, "min_tokens": 2}
    reply = ask(client, **request)
    assert (reply["token_ids"], reply["text"], reply["finish_reason"]) == ([BOS] * 3, "", "stop")


def test_plain_requests_have_the_rwkv_servers_defaults(client):
    shared = {"seed": 1, "logit_bias": dict.fromkeys(range(97, 123), 50)}
    usual = shared | {"temperature": 0.8, "top_p": 0.5, "max_tokens": 100}
    assert ask(client, prompt="Go", **shared)["generated_text"] == client.text(prompt="Go", **usual)
    messages = [{"role": "system", "content": "Be kind."}, *user("Hi <end>")]
    reply = ask(client, "/chat", system="Be kind.", prompt="Hi <end>", **shared)
    assert reply["bot_response"] == client.text(messages=messages, **usual)
    wide, unfiltered = (ask(client, prompt="Go", top_p=top_p, **shared) for top_p in (1, 0))
    assert wide == unfiltered
    given = {"prompt": "Go", "temperature": 1.5, "top_p": 0.9, **shared}
    assert ask(client, **given, max_length=7)["generated_text"] == client.text(
        **given, max_tokens=7
    )


def test_a_chat_ends_where_the_next_turn_begins_and_not_at_the_word_user(serve):
    said = " The User guide.\n\nSee: User: x \n\nUser: Thanks"
    client = serve(ScriptedRunner(saying(said), tokenizer=replace(TOKENIZER, chat_template=None)))
    expected = "The User guide.\n\nSee: User: x"
    assert ask(client, "/chat", prompt="Hi", system=None)["bot_response"] == expected
    frames = ask(client, "/chat", prompt="Hi", stream=True)
    assert "".join(frame["bot_response"] for frame in frames) == expected


def test_every_plugin_works_in_every_dialect(client):
    fields = {"use_beam_search": True, "n": 3, "guided_choice": ["north", "south"]}
    for path, body, key in (
        ("/generate", {"prompt_token_ids": IDS, "logprobs": 0}, "text"),
        ("/generate", {"prompt": "Go", "logprobs": 0}, "generated_text"),
        ("/chat", {"prompt": "Go", "logprobs": True}, "bot_response"),
    ):
        reply = ask(client, path, **body, **fields)
        first, second = reply.pop("choices")
        assert (reply, {first[key], second[key]}) == (first, {"north", "south"})
        assert first["beam_score"] >= second["beam_score"]
        assert first["logprobs"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/generate", {}, "prompt_token_ids"),
        ("/generate", {"prompt_token_ids": [999]}, "prompt_token_ids"),
        ("/chat", {"prompt": "a" * 1024}, "prompt"),
        ("/generate", {"prompt": ""}, "prompt"),
        ("/generate", {"prompt": "Go", "prompt_token_ids": [1]}, "prompt"),
        ("/generate", {"prompt_token_ids": [1.5]}, "prompt_token_ids[0]"),
        ("/generate", {"prompt": "Go", "max_length": 1, "max_tokens": 2}, "max_length"),
        ("/generate", {"prompt": "Go", "temprature": 1}, "temprature"),
        ("/chat", {"system": "Hi"}, "prompt"),
        ("/abort_request", {}, "trace_id"),
    ],
)
def test_a_bad_field_is_named(client, path, body, param):
    assert error_in(post(client, path, **body), 400)["param"] == param


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_is_aborted_by_its_trace_id_and_only_with_its_key(serve, stream):
    client = serve(ScriptedRunner(delay=0.005), server={"api_keys": ["mine", "yours"]})
    with begun(client, "mine", **ENDLESS, stream=stream) as running:
        wait_until(lambda: len(client.runner.batches) > 5)
        counts = [
            ask(client, "/abort_request", key=key, trace_id=name)["aborted"]
            for key, name in [("yours", "call-7"), ("mine", "other"), *[("mine", "call-7")] * 2]
        ]
    frames = running.result() if stream else [running.result()]
    assert (counts, frames[-1]["finish_reason"]) == ([0, 0, 1, 0], "abort")
    assert 0 < sum(len(frame["token_ids"]) for frame in frames) < 8000
    wait_until(lambda: not client.gateway.models[0].generator._worker._scheduled)
    assert post(client, "/abort_request", trace_id="call-7").status_code == 401


def test_a_request_that_waits_in_the_queue_can_be_aborted(serve):
    client = serve(ScriptedRunner(delay=0.005, sequences=1))
    with begun(client, **ENDLESS), begun(client, **ENDLESS | {"trace_id": "b"}, n=2) as waiting:
        ask(client, "/abort_request", trace_id="b")
        ends = [(each["token_ids"], each["finish_reason"]) for each in waiting.result()["choices"]]
        ask(client, "/abort_request", trace_id="call-7")
    assert ends == [([], "abort")] * 2


def test_an_abort_reaches_a_request_whose_body_is_on_its_way_and_no_later_one(serve):
    client = serve(ScriptedRunner(delay=0.005))

    def slowly():
        yield b" "
        wait_until(lambda: client.server.server_state.tasks)
        ask(client, "/abort_request", trace_id="call-7")
        yield json.dumps(ENDLESS).encode()

    assert client.http.post("/generate", content=slowly()).json()["finish_reason"] == "abort"
    assert ask(client, **ENDLESS | {"max_tokens": 2})["finish_reason"] == "length"


def test_a_failure_in_mid_stream_is_the_last_frame(serve):
    async def failing(events):
        yield await anext(events)
        raise ZeroDivisionError

    client = serve(extra={"faulty": plugin(gateway_transform=lambda: failing)})
    first, last = ask(client, prompt_token_ids=[5], stream=True)
    assert len(first["token_ids"]) == 1
    assert "'faulty' failed" in last["error"]["message"]


def test_ids_come_through_a_gateway_and_are_refused_where_a_server_has_none(serve):
    behind, request = serve(ScriptedRunner(saying("Hi"))), {"prompt_token_ids": [5, 6]}
    with in_front_of(f"{behind.url}/v1") as client:
        reply = ask(client, **request, prompt_embeds=[[2, 3], [3, 3]])
    assert reply["token_ids"] == [*b"Hi", END]
    with mock_upstream() as mock, in_front_of(mock.url) as client:
        assert error_in(post(client, **request), 400)["param"] == "prompt_token_ids"
        assert ask(client, prompt="Go")["generated_text"] == "Hello"


def test_the_routes_are_documented_and_go_with_the_plugin(serve):
    body = serve().http.get("/openapi.json").json()["paths"]["/generate"]["post"]["requestBody"]
    fields = body["content"]["application/json"]["schema"]["properties"]
    assert {"prompt_embeds", "max_length", "use_beam_search"} <= fields.keys()
    assert post(serve(plugins={"generate": False}), prompt="Go").status_code == 404


def test_token_events_have_a_version(serve):
    client, body = serve(), {"prompt_token_ids": [195, 169], "seed": 1}
    unsaid, first, later = (
        client.http.post("/generate", json=body | {"token_events": {"logprobs": 2, **it}}).json()
        for it in ({}, {"version": 1}, {"version": 2})
    )
    assert (first, len(first["token_events"])) == (unsaid, 16)
    assert later["error"]["message"] == "token_events.version: should be 1."

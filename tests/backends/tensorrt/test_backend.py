"""On a stand-in for the library. Expected values come from transformers and the torch backend."""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import jsonschema
import pytest

from gateway import StartupError
from gateway.testing import check
from gateway.testing.scripted import END
from tests.support.checkpoints import declared_as
from tests.support.engines import on_tensorrt, serving, standing_in, way
from tests.support.reference import SMOL, Reference
from tests.support.schemas import record
from tests.support.server import Client, float32, text_of, user, wait_until

MODES = [
    {"sampler_type": sampler, "overlap_scheduler": overlap}
    for sampler in ("TorchSampler", "TRTLLMSampler")
    for overlap in (False, True)
]
GREEDY = {"prompt": "Go on, go on", "temperature": 0, "max_tokens": 12}
ENDLESS = {"prompt": "Go", "max_tokens": 1000, "ignore_eos": True, "stream": True}
SCHEMA = record(a={"enum": ["x", "yy"]}, b={"type": "boolean"})


@pytest.fixture(scope="module", params=MODES, ids=str)
def client(request, toy):
    with on_tensorrt(toy(), **request.param) as client:
        yield client


@pytest.fixture(scope="module")
def local(toy):
    with serving(float32(toy(), "torch")) as client:
        yield client


def outcome(client, **request):
    reply = client.reply(**request)
    choices = [(each["text"], each["finish_reason"]) for each in reply["choices"]]
    return choices, reply["usage"]["completion_tokens"]


@pytest.mark.parametrize("options", MODES, ids=str)
def test_it_passes_the_conformance_suite(toy, options):
    with standing_in():
        report = check(**float32(toy(), "tensorrt_llm", **options))
    assert {result.outcome for result in report.results} == {"pass"}, report


def test_a_real_model_equals_transformers_natively_and_local_beams_when_stepped(
    both, reference, tmp_path
):
    beams = {"prompt": "A good name for a boat is", "n": 3, "max_tokens": 4}
    with on_tensorrt(declared_as("float32", SMOL, tmp_path)) as client:
        reply = client.sdk.chat.completions.with_raw_response.create(
            model="m", messages=user("Hi"), temperature=0, max_tokens=5, logprobs=True
        )
        found = client.reply(**beams, use_beam_search=True)["choices"]
    ids = reference.chat_ids(user("Hi"))
    tokens, [choice] = reference.greedy(ids, 5), reply.parse().choices
    assert reply.headers["x-gateway-path"] == "tensorrt_llm/native"
    assert choice.message.content == reference.decode(tokens)
    scores = [entry.logprob for entry in choice.logprobs.content]
    assert scores == pytest.approx(reference.scores(ids + tokens)[-5:], abs=1e-3)
    expected = both.reply(model="torch", **beams, use_beam_search=True)["choices"]
    assert found == [
        each | {"beam_score": pytest.approx(each["beam_score"], abs=1e-3)} for each in expected
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"n": 3},
        {"n": 2, "best_of": 3},
        {"max_tokens": 0},
        {"echo": True},
        {"presence_penalty": 2, "max_tokens": 60},
        {"repetition_penalty": 3},
        {"repetition_penalty": 3, "frequency_penalty": 1},
        {"logit_bias": {END: 100}},
        {"logit_bias": {END: 100}, "min_tokens": 4},
        {"logit_bias": {END: 100}, "ignore_eos": True},
        {"logit_bias": {65: 100}, "stop": "AAA"},
        {"logit_bias": {65: 100}, "stop_token_ids": [65]},
        {"temperature": 2, "min_p": 1.0},
        {"temperature": 2, "top_p": 0},
        {"temperature": 2, "top_k": 1},
        {"guided_regex": "[a-z]{5}"},
        {"guided_choice": ["north", "south"]},
        {"guided_grammar": 'root ::= "<" [a-z] ">"', "stop_token_ids": [62]},
        {"response_format": {"type": "json_object"}},
    ],
    ids=str,
)
def test_whichever_way_a_request_goes_it_equals_the_local_engine(client, local, fields):
    request = GREEDY | fields
    assert outcome(client, **request) == outcome(local, **request)
    assert text_of(client.chunks(**request)) == local.texts(**request)[0]


def test_a_seed_repeats_a_reply_and_without_one_replies_differ(client):
    first, again, other = (client.texts(prompt="Go", n=2, seed=seed) for seed in (5, 5, 6))
    assert first == again
    assert len({*first, *other}) == 4
    assert client.text(prompt="Go", top_k=-1) != client.text(prompt="Go", top_k=-1)


def test_a_prompt_in_the_librarys_cache_is_scored_in_full(client, toy):
    ids = list(range(100))
    client.reply(prompt=ids)
    assert client.reply(prompt=ids)["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
    choice = client.choice(prompt=ids, echo=True, logprobs=0, max_tokens=0)
    expected = [None, *Reference(toy()).scores(ids)]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("guides", "expected"), [("auto", "native"), ("none", "stepped")])
def test_a_schema_holds_whether_or_not_the_library_has_guides(toy, guides, expected):
    with on_tensorrt(toy(), guided_decoding_backend=guides, overlap_scheduler=True) as client:
        response = client.post({"prompt": "Go", "guided_json": SCHEMA, "max_tokens": 40})
    assert way(response) == expected
    jsonschema.validate(json.loads(response.json()["choices"][0]["text"]), SCHEMA)


def test_a_model_for_beams_runs_them_natively_and_refuses_all_else(toy, local):
    request = {"prompt": "Go", "use_beam_search": True, "best_of": 3, "n": 2, "max_tokens": 6}
    with on_tensorrt(toy(), max_beam_width=3) as client:
        for fields in ({}, {"length_penalty": 2, "stop_token_ids": list(range(0, 250, 9))}):
            assert way(client.post(request | fields)) == "native"
            assert outcome(client, **request | fields) == outcome(local, **request | fields)
        sent = len(client.llm.requests)
        for fields in (
            {"use_beam_search": False},
            {"best_of": 2},
            {"logprobs": 0},
            {"stop": "a"},
            {"guided_regex": "a"},
            {"length_penalty": -1},
            {"logit_bias": {1: 1}},
        ):
            assert client.error(**request | fields, stream=True)["param"] in fields
        assert len(client.llm.requests) == sent


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [259]},
        {"prompt": "a" * 1024},
        {"logit_bias": {999: 1}},
        {"stop_token_ids": [999]},
        {"guided_json": {"type": "strnig"}},
        {"prompt": "", "prompt_embeds": [[0.0] * 64]},
    ],
    ids=range(6),
)
def test_a_bad_request_never_reaches_the_library(client, fields):
    sent = len(client.llm.requests)
    assert client.error(**GREEDY | fields, stream=True)["param"] in fields
    assert len(client.llm.requests) == sent


def test_a_client_that_leaves_aborts_its_request_running_or_queued(toy):
    with on_tensorrt(toy(), max_batch_size=1) as client:
        with client.http.stream("POST", "/v1/completions", json=ENDLESS | {"n": 2}):
            wait_until(lambda: client.llm.running and client.llm.queued)
        wait_until(lambda: not client.gateway.models[0].load)
        assert [each.result.was_aborted for each in client.llm.requests] == [True, True]
        assert client.text(**GREEDY)
    assert client.llm.is_shut_down


def test_a_worker_that_hangs_or_fails_gives_an_error_and_serves_again(toy, monkeypatch):
    with on_tensorrt(toy(), stall_seconds=1) as client:
        client.llm.awake.clear()
        with ThreadPoolExecutor(1) as pool, closing(Client(client.url)) as other:
            inline = pool.submit(other.error, 504, **GREEDY, min_tokens=1)
            assert client.error(504, **GREEDY) == inline.result()
        client.llm.awake.set()
        with monkeypatch.context() as patch:
            patch.setattr(client.llm.model, "forward", lambda *_: {}["another's prompt"])
            assert "another's" not in client.error(500, **GREEDY)["message"]
        assert client.text(**GREEDY)


def test_a_worker_that_hangs_is_soon_unhealthy(toy, monkeypatch):
    with on_tensorrt(toy()) as client:
        healthy = client.gateway.models[0].generator.healthy
        assert asyncio.run(healthy())
        monkeypatch.setattr("gateway_tensorrt_llm.generator.PROBE_SECONDS", 0.1)
        client.llm.awake.clear()
        assert not asyncio.run(healthy())


def test_options_reach_the_library(toy):
    options = {"max_num_tokens": 99, "kv_cache_config": {"free_gpu_memory_fraction": 0.5}}
    with on_tensorrt(toy(), **options) as client:
        arguments = client.llm.args
        assert client.reply(prompt="a" * 1022)["usage"]["completion_tokens"] == 1
    assert arguments.max_num_tokens == 99
    assert arguments.kv_cache_config.free_gpu_memory_fraction == 0.5


def test_start_up_says_what_is_missing(toy, monkeypatch):
    def refusal(**options):
        with (
            pytest.raises(StartupError) as caught,
            serving(float32(toy(), "tensorrt_llm", **options)),
        ):
            pass
        return str(caught.value)

    with standing_in():
        assert "need 2 GPUs, and there are 1" in refusal(tensor_parallel_size=2)
        with monkeypatch.context() as patch:
            patch.setenv("PATH", "")
            assert refusal().endswith("an NVIDIA GPU, and nvidia-smi shows none.")
        monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
        assert "cannot run: it needs the `tensorrt-llm` extra" in refusal()

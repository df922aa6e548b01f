"""What clients of vLLM and llama-server send, and OpenAI's older fields."""

from dataclasses import replace

import pytest
from pydantic import BaseModel

from gateway.testing import ScriptedRunner, saying
from gateway.testing.scripted import BOS, END, TOKENIZER
from tests.support.agents import HERMES, LAMP, THINKER, streamed
from tests.support.plugins import plugin
from tests.support.responses import CALL, EVERYTHING
from tests.support.schemas import record
from tests.support.server import running, text_of, user

ONE = record(a={"const": 1})


def test_usage_can_come_in_every_chunk(fake):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = fake.chunks(
        prompt=["Go", "On"], n=2, max_tokens=3, echo=True, stream_options=options
    )
    counts = [it["usage"]["completion_tokens"] for it in chunks]
    assert counts == sorted(counts)
    assert set(counts) - {0} == set(range(1, 13))
    assert chunks[-1]["usage"].items() < last["usage"].items()
    first, *_ = fake.chunks(messages=user("Go"), max_tokens=1, stream_options=options)
    assert (
        first["usage"]["prompt_tokens"]
        == fake.reply(messages=user("Go"), max_tokens=1)["usage"]["prompt_tokens"]
    )


def test_ignoring_unknown_fields_covers_nested_keys_and_never_a_format(serve):
    client = serve(server={"unknown_fields": "ignore"})
    body = {
        "prompt": "Go",
        "stream_options": {"novel": 1},
        "response_format": {"type": "text", "novel": 1},
    }
    assert client.chunks(**body)
    assert serve().error(**body, stream=True)["param"] == "stream_options.novel"
    for format in (
        {"response_format": {"type": "json_object", "schema": ONE}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": ONE, "novel": 1}}},
        {"json_schema": ONE, "grammar": ""},
        {"grammar": r'root ::= "{\"a\": 1}"'},
    ):
        assert client.text(messages=user("Go"), **format) == '{"a": 1}'
    off = serve(server={"unknown_fields": "ignore"}, plugins={"structured_output": False})
    assert off.error(prompt="Go", json_schema=ONE)["param"] == "json_schema"


def test_an_alias_means_its_field_and_is_named_in_errors(serve):
    client = serve(ScriptedRunner(context_length=40), model={"defaults": {"max_tokens": 5}})
    body = {"prompt": "Go", "seed": 1, "max_tokens": -1}
    damped = client.text(**body, repetition_penalty=3)
    assert client.text(**body, repeat_penalty=3) == damped != client.text(**body)
    assert len(damped) == len(client.text(prompt="Go", n_predict=-1)) == 38
    for fields in {"repeat_penalty": 0}, {"grammar": "("}, {"n_predict": 1, "max_tokens": 2}:
        error = client.error(prompt="Go", **fields)
        assert error["param"] == next(iter(fields)) == error["message"].partition(":")[0]
    assert len(client.text(prompt="Go", n_predict=2, max_tokens=2)) == 2
    assert "makes no audio" in client.error(messages=user("Go"), audio={})["message"]


def test_a_plugin_keeps_a_field_that_is_also_an_alias(serve):
    class Fields(BaseModel):
        grammar: int = 0

    assert serve(extra={"a": plugin(gateway_request_fields=lambda: Fields)}).text(
        prompt="Go", grammar=1
    )


def test_the_chunk_with_the_finish_reason_has_no_text(agent):
    client = agent(THINKER)
    client.say(EVERYTHING)
    for limit in range(2, len(EVERYTHING), 9):
        body = {"messages": user("Go"), "tools": [LAMP], "max_tokens": limit, "logprobs": True}
        assert client.chunks(**body)[-1]["choices"][0]["delta"] == {}
    *chunks, last = client.chunks(prompt="assistant:", max_tokens=3, use_beam_search=True)
    assert (text_of(chunks), text_of([last])) == ("<think>Hm", "")
    assert "beam_score" in last["choices"][0]


def test_legacy_functions_run_as_tools(agent):
    client = agent(HERMES)
    client.say(f"{CALL}\n{CALL}")
    body = {"messages": user("Go"), "functions": [LAMP["function"]], "temperature": 0}
    for choice in client.choice(**body), streamed(client, **body)["choices"][0]:
        call = choice["message"]["function_call"]
        assert (call["name"], call["arguments"]) == ("set_lamp", '{"state": "on"}')
        assert choice["finish_reason"] == "function_call"
        assert not choice["message"].get("tool_calls")
    client.say("No.", otherwise=b'"}n\n')
    assert client.choice(**body, function_call={"name": "set_lamp"})["message"]["content"] is None
    result = {"role": "function", "name": "set_lamp", "content": "ok"}
    said = {"role": "assistant", "content": None, "function_call": call}
    assert client.text(**body | {"messages": [*user("Go"), said, result]}) == "No."
    assert client.runner.prompt.endswith(f"{CALL}<end>tool: ok<end>")
    assert client.error(messages=user("Go"), functions=[{}])["param"] == "functions[0].name"


@pytest.mark.parametrize(
    ("fields", "plain", "with_control", "with_stop", "with_both"),
    [
        ({}, "aébc", "a<s>é<s>bc", "aébc", "a<s>é<s>bc<end>"),
        ({"stop": "bc"}, "aé", "a<s>é<s>", "aébc", "a<s>é<s>bc"),
        ({"stop": "ébx"}, "aébc", "a<s>é<s>bc", "aébc", "a<s>é<s>bc<end>"),
        ({"stop": "<s>b"}, "aé", "a<s>é", "aé<s>b", "a<s>é<s>b"),
        ({"stop_token_ids": [98]}, "aé", "a<s>é<s>", "aéb", "a<s>é<s>b"),
        ({"max_tokens": 2}, "a", "a<s>", "a", "a<s>"),
    ],
)
def test_hidden_tokens_can_be_shown(serve, fields, plain, with_control, with_stop, with_both):
    client = serve(ScriptedRunner(saying("a", BOS, "é", BOS, "bc")))
    control, stop = {"skip_special_tokens": False}, {"include_stop_str_in_output": True}
    for more, text in (
        ({}, plain),
        (control, with_control),
        (stop, with_stop),
        (control | stop, with_both),
    ):
        body = {"messages": user("Go"), "logprobs": True, **fields, **more}
        choice = client.choice(**body)
        assert choice["message"]["content"] == text_of(client.chunks(**body)) == text
        assert b"".join(bytes(it["bytes"]) for it in choice["logprobs"]["content"]).decode() == text


def test_token_ids_come_where_vllm_has_them_even_through_another_gateway(serve):
    behind = serve(ScriptedRunner(saying("Hi"), tokenizer=replace(TOKENIZER, prompt_prefix=(BOS,))))
    with running({"models": {"m": {"source": f"{behind.url}/v1"}}}) as front:
        for client in behind, front:
            for choice in client.reply(prompt="Go", n=2, echo=True, return_token_ids=True)[
                "choices"
            ]:
                assert choice["prompt_token_ids"] == [BOS, *b"Go"]
                assert choice["token_ids"] == [*b"Hi", END]
            body = {"messages": user("Go"), "return_token_ids": True}
            prompt = [*b"user: Go", END, *b"assistant: "]
            assert client.reply(**body)["prompt_token_ids"] == prompt
            first, *rest = client.chunks(**body)
            assert first["prompt_token_ids"] == prompt
            assert not any("prompt_token_ids" in it for it in rest)
            assert [id for it in rest for id in it["choices"][0].get("token_ids", ())] == [
                *b"Hi",
                END,
            ]
            assert client.text(prompt="Go", stop="i", include_stop_str_in_output=True) == "Hi"
    behind = serve(ScriptedRunner(context_length=40))
    with running({"models": {"m": {"source": f"{behind.url}/v1"}}}) as front:
        assert len(front.text(prompt="Go", max_tokens=-1)) == 38


def test_a_reply_has_a_bounded_number_of_prompt_scores(serve):
    error = serve().error(prompt="a" * 100, max_tokens=1, n=128, prompt_logprobs=20)
    assert (error["param"], error["code"]) == ("prompt_logprobs", "limit_exceeded")


def test_prompt_logprobs_are_those_of_transformers(mini):
    ids = mini.reference.tokenizer.encode("The lamp is on, and so")
    first, *scores = mini.choice(prompt=ids, max_tokens=1, prompt_logprobs=2)["prompt_logprobs"]
    assert first is None
    for at, (id, found) in enumerate(zip(ids[1:], scores, strict=True), 1):
        expected = mini.reference.logprobs(ids[:at])[-1]
        best = expected.argsort()[-2:].tolist()[::-1]
        assert {int(key) for key in found} == {id, *best}
        assert [found[str(each)]["rank"] for each in best] == [1, 2]
        for key, entry in found.items():
            assert entry["logprob"] == pytest.approx(float(expected[int(key)]), abs=1e-3)


def test_a_seed_of_minus_one_is_random(serve):
    client = serve(model={"defaults": {"seed": 1}})
    for asked in ({"prompt": "Go"}, {"messages": user("Go")}):
        assert len({client.text(**asked, seed=-1, max_tokens=20) for _ in range(3)}) == 3


def test_a_whole_number_may_be_written_as_a_float(serve):
    client = serve()
    assert len(client.text(prompt="Go", max_tokens=2.0, seed=1.0, top_k=3.0)) == 2
    assert client.error(prompt="Go", max_tokens=2.5)["param"] == "max_tokens"
    options = {"num_ctx": 8192.0, "num_predict": 2.0}
    body = {"model": "fake", "prompt": "Go", "stream": False, "options": options}
    assert client.http.post("/api/generate", json=body).json()["eval_count"] == 2


def test_llama_servers_own_page_sends_all_its_settings(serve):
    client, asked = serve(), {"messages": user("Go"), "max_tokens": 9, "seed": 1}
    idle = {"dynatemp_range": 0, "dynatemp_exponent": 1, "xtc_probability": 0, "xtc_threshold": 0.1}
    idle |= {"repeat_last_n": 64, "repeat_penalty": 1, "dry_multiplier": 0, "dry_base": 1.75}
    idle |= {"dry_penalty_last_n": -1, "mirostat": 0, "mirostat_tau": 5, "typical_p": 1, "lora": []}
    hints = {"samplers": ["top_k"], "cache_prompt": True, "timings_per_token": True}
    response = client.post(asked | idle | hints)
    assert response.json()["choices"][0]["message"]["content"] == client.text(**asked)
    assert set(response.headers["x-gateway-omitted"].split(",")) == hints.keys()
    assert client.text(**asked, logit_bias=[[97, 100], [98, False]]) == "a" * 9
    assert client.error(**asked, lora=[{"id": 0, "scale": 1}])["param"] == "lora"

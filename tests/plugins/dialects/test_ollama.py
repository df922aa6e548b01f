"""The routes under /api, through Ollama's client."""

import time

import httpx
import numpy as np
import ollama
import pytest

from gateway.testing import ScriptedRunner, saying
from tests.support.agents import HERMES, THINKER, tool
from tests.support.responses import CALL, EVERYTHING
from tests.support.schemas import record
from tests.support.server import running, user

# The client drops the keywords that it does not know, and orders the others.
STATE = {"state": {"enum": ["on", "off"]}}
LAMP = tool("set_lamp", {"type": "object", "required": ["state"], "properties": STATE})
GREEDY = {"temperature": 0}


def test_a_tool_loop_gives_the_prompt_that_a_chat_does(agent):
    client = agent("{{ messages | map(attribute='reasoning_content') | join }}" + THINKER)
    client.say(EVERYTHING)
    api, asked = ollama.Client(client.url), {"tools": [LAMP], "options": GREEDY, "think": True}
    whole = api.chat("fake:latest", user("Go"), **asked)
    said = whole.message
    assert (said.thinking, said.content, whole.done_reason) == ("Hm.", "Sure.", "stop")
    assert [it.function.arguments for it in said.tool_calls] == [{"state": "on"}] * 2
    *lines, last = api.chat("fake", user("Go"), stream=True, **asked)
    assert "".join(it.message.thinking or "" for it in lines) == "Hm."
    assert [it.message.content for it in lines if it.message.content] == [*"Sure."]
    assert [call for it in lines for call in it.message.tool_calls or ()] == said.tool_calls
    assert {it.done for it in lines} == {False}
    assert (last.done, last.eval_count) == (True, whole.eval_count)
    assert last.total_duration >= last.eval_duration > 0

    results = [{"role": "tool", "content": "ok", "tool_name": "set_lamp"}] * 2
    count = api.chat("fake", [*user("Go"), said, *results], **asked).prompt_eval_count
    prompt = client.runner.prompt
    message = client.choice(messages=user("Go"), tools=[LAMP], **GREEDY)["message"]
    usage = client.reply(messages=[*user("Go"), message, *results], tools=[LAMP])["usage"]
    assert (client.runner.prompt, usage["prompt_tokens"]) == (prompt, count)


def test_a_result_answers_the_call_to_its_tool_and_a_cut_call_is_not_reported(agent):
    ids = "{% for m in messages %}{{ m.tool_call_id }}{% endfor %}"
    client = agent(ids + HERMES)
    client.say(CALL)
    calls = [{"function": {"name": name, "arguments": {}}} for name in "aba"]
    results = [{"role": "tool", "content": "ok", "tool_name": name} for name in "baa"]
    messages = [*user("Go"), {"role": "assistant", "tool_calls": calls}, *results]
    options = {"num_predict": CALL.index("state")}
    cut = ollama.Client(client.url).chat("fake", messages, tools=[LAMP], options=options)
    assert client.runner.prompt.startswith("call_1_1call_1_0call_1_2")
    assert (cut.message.tool_calls, cut.done_reason) == (None, "length")


def test_options_and_formats_mean_what_they_do_at_openais_routes(serve):
    client = serve(ScriptedRunner(context_length=64))
    api, shared = ollama.Client(client.url), {"seed": 3, "top_k": 5, "stop": ["zz"]}
    options = shared | {"repeat_penalty": 1.5, "num_predict": 20, "mirostat": 0}
    fields = shared | {"repetition_penalty": 1.5, "max_tokens": 20}
    raw = api.generate("fake", "Go", raw=True, options=options, logprobs=True, top_logprobs=2)
    choice = client.choice(prompt="Go", logprobs=0, **fields)
    assert raw.response == choice["text"]
    assert [it.logprob for it in raw.logprobs] == choice["logprobs"]["token_logprobs"]
    assert {len(it.top_logprobs) for it in raw.logprobs} == {2}
    lines = api.generate("fake", "Go", system="Be.", options=options, stream=True)
    messages = [{"role": "system", "content": "Be."}, *user("Go")]
    assert "".join(it.response for it in lines) == client.text(messages=messages, **fields)
    for limit in None, -1, -2:
        assert api.generate("fake", "Go", raw=True, options={"num_predict": limit}).eval_count == 62
    assert api.generate("fake", "Go", format=record(a={"const": 1})).response == '{"a": 1}'
    assert api.generate("fake", "Go", format="json").response.startswith("{")

    body = {"prompt": "Go", "options": {"num_ctx": 9}, "keep_alive": "5m", "guided_choice": ["a"]}
    response = client.http.post("/api/generate", json=body)
    assert response.headers["x-gateway-omitted"] == "options.num_ctx,keep_alive"
    assert response.headers["content-type"] == "application/x-ndjson"
    assert '"response":"a"' in response.text


def test_a_slow_stream_is_kept_alive_and_a_failure_raises(serve):
    def script(tokens):
        return saying("Hello")(tokens) if tokens[-1] != ord("l") else 1 / 0

    client = serve(ScriptedRunner(script, delay=0.05), server={"keep_alive_seconds": 0.01})
    assert client.http.post("/api/chat", json={"messages": user("Go")}).text.startswith(" ")
    lines = ollama.Client(client.url).chat("fake", user("Go"), stream=True)
    assert next(lines).message.content == "H"
    with pytest.raises(ollama.ResponseError, match="backend failed"):
        list(lines)


def test_a_key_sees_and_loads_its_own_models(serve):
    keys = [{"key": "a", "models": ["fake", "later"]}]
    others = {"later": {"lazy": True}, "hidden": {}}
    client = serve(model={"chat_template": THINKER}, others=others, server={"api_keys": keys})
    api = ollama.Client(client.url, headers={"authorization": "Bearer a"})
    assert [it.model for it in api.list().models] == ["fake", "later"]
    shown = api.show("fake")
    assert (shown.template, shown.capabilities) == (THINKER, ["completion", "tools", "thinking"])
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 8192
    assert api.show("later").template is None
    assert [(it.model, it.context_length) for it in api.ps().models] == [("fake", 8192)]
    assert api.generate("later").done_reason == "load"
    assert [it.model for it in api.ps().models] == ["fake", "later"]
    assert "thinking" not in api.show("later").capabilities
    for name, status in ("hidden", 403), ("absent", 404):
        with pytest.raises(ollama.ResponseError, match=f"{name}.*{status}"):
            api.show(name)
    with pytest.raises(ollama.ResponseError, match="Only a hub id can be pulled"):
        api.pull("a")
    for manage in (
        lambda: api.push("a"),
        lambda: api.create("a"),
        lambda: api.create_blob(__file__),
        lambda: api.copy("fake", "b"),
        lambda: api.delete("fake"),
    ):
        with pytest.raises(ollama.ResponseError, match="set by its operator"):
            manage()
    with pytest.raises(ollama.ResponseError, match=r"admin.*403"):
        api.generate("fake", keep_alive=0)


def test_embeddings_are_openais_and_long_texts_are_cut(toy):
    model = {"source": str(toy()), "options": {"pooling": "mean"}, "context_length": 32}
    with running({"models": {"m": model}}) as client:
        api, texts = ollama.Client(client.url), ["A ferry", "b" * 32]
        expected = client.sdk.embeddings.create(model="m", input=texts, dimensions=8).data
        reply = api.embed("m", ["A ferry", "b" * 99], dimensions=8)
        np.testing.assert_array_equal(reply.embeddings, [it.embedding for it in expected])
        assert api.embeddings("m", "A ferry").embedding == api.embed("m", "A ferry").embeddings[0]
        assert api.show("m").capabilities == ["embedding"]
        with pytest.raises(ollama.ResponseError, match="input has 99 tokens"):
            api.embed("m", "b" * 99, truncate=False)


BAD = [
    (
        "chat",
        {"messages": [{"role": "user", "images": ["a"]}]},
        "messages[0].images[0]: it is not valid",
    ),
    ("chat", {"options": {"temperature": 9}}, "options.temperature: "),
    ("chat", {"options": {"num_predict": -3}}, "options.num_predict: "),
    ("chat", {"options": {"mirostat": 3}}, "options.mirostat: "),
    ("chat", {"format": {"type": "array", "uniqueItems": True}}, "format: "),
    ("chat", {"tools": [{"function": {"name": ""}}]}, "tools[0].function.name: "),
    ("generate", {"suffix": "a"}, "suffix: "),
    ("generate", {"context": [1]}, "context: "),
    ("generate", {"raw": True, "system": "a"}, "system: "),
    ("generate", {"raw": True, "think": True}, "think: a raw"),
    ("generate", {"top_logprobs": 1}, "top_logprobs needs"),
    ("embed", {"input": [1]}, "input"),
]


def test_bad_input_gets_ollamas_error_with_the_field(serve):
    client, usual = serve(), {"chat": {"messages": user("Go")}, "generate": {"prompt": "Go"}}
    for route, fields, start in BAD:
        response = client.http.post(f"/api/{route}", json=usual.get(route, {}) | fields)
        assert response.status_code == 400
        assert response.json()["error"].startswith(start)


def test_the_command_line_shows_lists_and_stops_a_model(toy):
    model = {"source": str(toy()), "idle_seconds": 600}
    with running({"models": {"m": model}}) as client:
        api = ollama.Client(client.url)
        unused = {"system": "", "template": "", "verbose": False, "options": None, "name": ""}
        assert client.http.post("/api/show", json={"model": "m", **unused}).status_code == 200
        [loaded] = api.ps().models
        assert loaded.size == pytest.approx(
            sum(it.stat().st_size for it in toy().iterdir()), rel=0.6
        )
        assert loaded.expires_at.timestamp() == pytest.approx(time.time() + 600, abs=60)
        assert api.generate("m", keep_alive=0).done_reason == "unload"
        assert not api.ps().models
        assert api.list().models[0].size > 0
        assert api.pull("m:latest").status == next(api.pull("m", stream=True)).status == "success"
        assert api.embed("m", []).embeddings == []
        last = api.generate("m", "Go", options={"num_predict": 2}).model_dump()
        assert all(
            last[name] > 0
            for name in last
            if name.endswith(("_duration", "eval_count")) and "cache" not in name
        )


def test_a_program_needs_no_content_type_and_a_page_does(serve):
    url, body = f"{serve().url}/api/generate", '{"prompt": "Go", "options": {"num_predict": 1}}'
    form = {"content-type": "application/x-www-form-urlencoded"}
    for headers in {}, form:
        assert httpx.post(url, content=body, headers=headers).status_code == 200
    for page, status in ({"origin": "http://a.example"}, 403), ({"sec-fetch-site": "none"}, 415):
        assert httpx.post(url, content=body, headers=form | page).status_code == status

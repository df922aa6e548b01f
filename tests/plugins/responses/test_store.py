"""Stored responses: through the SDK, between keys, within their bounds, and across a kill."""

import json
import sqlite3
from contextlib import closing

import openai
import pytest
from openai.types import responses

from gateway import StartupError
from gateway_responses import history, store
from tests.support import replies
from tests.support.agents import THINKER
from tests.support.pages import ROOT
from tests.support.plugins import SLOW_BACKEND
from tests.support.process import gateway_process
from tests.support.responses import EVERYTHING, PATH, TOOL, events, whole
from tests.support.server import Client, error_in, user, wait_until

KEYS = {"api_keys": ["one", "two"]}


def is_stored(client, response):
    return client.http.get(f"{PATH}/{response['id']}").status_code == 200


def test_an_id_and_references_give_the_prompt_that_the_items_do(agent):
    client = agent("{{ messages | map(attribute='reasoning_content') | join }}" + THINKER)
    client.say(EVERYTHING)
    first = events(client, tools=[TOOL], instructions="Not carried over.")[-1]["response"]
    results = [
        {"type": "function_call_output", "call_id": each["call_id"], "output": "ok"}
        for each in first["output"][2:]
    ]
    references = [{"type": "item_reference", "id": each["id"]} for each in first["output"]]
    bare = [{"id": each["id"]} for each in first["output"]]
    prompts = []
    for body in [
        *({"input": user("Go") + said + results} for said in (first["output"], references, bare)),
        {"input": results, "previous_response_id": first["id"]},
    ]:
        last = whole(client, tools=[TOOL], **body)
        prompts.append(client.runner.prompt)
    assert set(prompts) == {prompts[0]}
    assert "tool: ok" in prompts[0]
    assert last["previous_response_id"] == first["id"]

    client.sdk.responses.delete(first["id"])
    whole(client, tools=[TOOL], input="And?", previous_response_id=last["id"])
    assert prompts[0].removeprefix("Hm.") in client.runner.prompt
    with pytest.raises(openai.NotFoundError):
        client.sdk.responses.retrieve(first["id"])


def test_a_response_and_its_input_read_back(serve):
    client = serve()
    said = [{"role": ("user", "assistant")[n % 2], "content": str(n), "id": "a"} for n in range(5)]
    response = whole(client, input=said, max_output_tokens=2, metadata={"a": "b"})
    assert client.http.get(f"{PATH}/{response['id']}").json() == response
    assert (response["store"], response["metadata"]) == (True, {"a": "b"})
    listing = client.sdk.responses.input_items.list
    for order, texts in ("asc", "01234"), ("desc", "43210"):
        pages = listing(response["id"], limit=2, order=order, include=["web_search_call.results"])
        assert "".join(item.content[0].text for item in pages) == texts
    path = f"{PATH}/{response['id']}/input_items"
    replies.parse(client.http.get(path).text, responses.ResponseItemList)
    for name, value in {"limit": 0, "after": "b", "order": "up"}.items():
        assert error_in(client.http.get(path, params={name: value}), 400)["param"] == name
    assert not is_stored(client, whole(client, store=False, max_output_tokens=1))


def test_input_tokens_are_those_that_a_response_reads(agent):
    client = agent(THINKER)
    client.say("Hi")
    body = {"input": "More", "tools": [TOOL], "previous_response_id": whole(client)["id"]}
    counted = client.sdk.responses.input_tokens.count(**body).input_tokens
    assert counted == whole(client, **body)["usage"]["input_tokens"] > 100


def test_a_key_sees_only_its_own_even_if_the_keys_change_places(serve, tmp_path):
    plugins = {"responses": {"path": str(tmp_path / "new" / "a.db")}}
    response = whole(serve(server=KEYS, plugins=plugins).with_key("one"), max_output_tokens=2)
    client = serve(server={"api_keys": ["two", "one"]}, plugins=plugins).with_key("two")
    path = f"{PATH}/{response['id']}"
    for each in (
        client.http.get(path),
        client.http.delete(path),
        client.http.get(f"{path}/input_items"),
    ):
        error_in(each, 404)
    for body in (
        {"previous_response_id": response["id"]},
        {"input": [{"id": response["output"][0]["id"]}]},
    ):
        assert "not stored" in error_in(client.http.post(PATH, json=body), 400)["message"]
    assert is_stored(client.with_key("one"), response)
    assert {each.stat().st_mode & 0o077 for each in (tmp_path / "new").iterdir()} == {0}


def test_the_key_with_the_most_loses_its_oldest(serve):
    client = serve(server=KEYS, plugins={"responses": {"max_bytes": 7000}})
    few = whole(client.with_key("two"), max_output_tokens=1)
    many = [whole(client.with_key("one"), max_output_tokens=1) for _ in range(8)]
    kept = [is_stored(client, each) for each in many]
    assert kept == sorted(kept)
    assert 1 < sum(kept) < 5
    for size in 5200, 7000:  # The first would fit if the other key's went.
        huge = whole(client, max_output_tokens=1, metadata={"a": "b" * size})
        assert (huge["store"], is_stored(client, huge)) == (False, False)
    assert is_stored(client, many[-1])
    assert is_stored(client.with_key("two"), few)


def test_an_old_response_goes_from_the_file_with_no_further_request(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PURGE_SECONDS", 0.01)
    client = serve(plugins={"responses": {"path": str(tmp_path / "a.db"), "max_age_seconds": 0.2}})
    response = whole(client, max_output_tokens=1)
    assert response["store"]
    with closing(sqlite3.connect(tmp_path / "a.db")) as db:
        wait_until(lambda: not db.execute("SELECT * FROM items").fetchall())
    assert not is_stored(client, response)


def test_references_cannot_multiply_an_item_past_the_limit(serve, monkeypatch):
    monkeypatch.setattr(store, "MOST_RECALLED_BYTES", 3000)
    client = serve()
    first = whole(
        client, input=[{"role": "user", "content": "a" * 1000, "id": "a"}], max_output_tokens=1
    )
    whole(client, input=[{"id": "a"}] * 2, max_output_tokens=1)
    error = error_in(client.http.post(PATH, json={"input": [{"id": "a"}] * 3}), 400)
    assert (error["param"], error["code"]) == ("input", "limit_exceeded")
    monkeypatch.setattr(history, "MOST_ITEMS", 2)
    body = {"input": "More", "previous_response_id": first["id"]}
    assert error_in(client.http.post(PATH, json=body), 400)["code"] == "limit_exceeded"


@pytest.mark.slow
def test_a_response_of_an_isolated_model_survives_a_kill(tmp_path):
    model = {"source": "m", "backend": "slow", "options": {"delay": 0}, "isolate": True}
    plugins = SLOW_BACKEND | {"responses": {"path": str(tmp_path / "a.db")}}
    (config := tmp_path / "a.yaml").write_text(
        json.dumps({"models": {"m": model}, "plugins": plugins})
    )
    with gateway_process("--config", config) as server, closing(Client(server.url)) as client:
        first = events(client, max_output_tokens=5)[-1]["response"]
        server.popen.kill()
    with gateway_process("--config", config) as server, closing(Client(server.url)) as client:
        assert client.http.get(f"{PATH}/{first['id']}").json() == first
        second = whole(client, previous_response_id=first["id"], max_output_tokens=1)
        assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"]


def test_a_file_of_the_first_format_opens_whole(serve, tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db")) as db:
        db.executescript((ROOT / "tests/data/responses-v1.sql").read_text())
    plugins = {"responses": {"path": str(tmp_path / "a.db"), "max_age_seconds": 1e10}}
    client = serve(server=KEYS, plugins=plugins).with_key("one")
    assert client.sdk.with_options(api_key="one").responses.retrieve("resp_1").output_text == "Hi"
    whole(client, previous_response_id="resp_1", input=[{"id": "msg_in"}], max_output_tokens=1)
    assert bytes(id for id in client.runner.fed if id < 256).startswith(
        b"user: Goassistant: Hiuser: Go"
    )


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (None, "not a database"),
        ("CREATE TABLE notes (text)", "another program's"),
        (
            f"CREATE TABLE a (b); PRAGMA application_id = {int.from_bytes(b'GWrs')};"
            "PRAGMA user_version = 4",
            "needs a newer release",
        ),
    ],
    ids=["text", "foreign", "newer"],
)
def test_a_file_that_is_not_ours_stops_start_up_and_is_left_alone(serve, tmp_path, script, words):
    path = tmp_path / "a.db"
    if script:
        with closing(sqlite3.connect(path)) as db:
            db.executescript(script)
    else:
        path.write_text("Dear diary\n" * 100)
    before = path.read_bytes()
    with pytest.raises(StartupError, match=f"a.db.*{words}"):
        serve(plugins={"responses": {"path": str(path)}})
    assert path.read_bytes() == before

"""A server's own tool calls and reasoning, however it words them."""

import pytest

from tests.support.agents import LAMP, NOTE, gist, streamed
from tests.support.engines import in_front_of
from tests.support.server import user
from tests.support.upstream import DONE, answering, mock_upstream, streaming


def chunks(*deltas):
    parts = [{"choices": [{"index": 0, "delta": each}]} for each in deltas]
    return streaming(*parts, {"choices": [{"index": 0, "finish_reason": "tool_calls"}]}, DONE)


def piece(arguments, name=None, **head):
    return {**head, "function": {"name": name, "arguments": arguments}}


def calls(*pieces):
    return ({"tool_calls": [each]} for each in pieces)


A, B = {"id": "1", "type": "function"}, {"id": "2", "type": "function"}
WHOLE = {"reasoning": "Hm", "tool_calls": [piece("{}", "a", **A), piece("[]", "b", **B)]}
REPLIES = {
    "whole": answering(200, {"choices": [{"message": WHOLE, "finish_reason": "tool_calls"}]}),
    "repeating": chunks(
        {"reasoning": "Hm", "reasoning_content": "Hm"},
        *calls(piece("{", "a", index=0, **A), piece("[]", "b", index=1, **B)),
        *calls(piece("}", "a", index=0, **A)),
    ),
    "one index": chunks(
        {"reasoning": "Hm"},
        *calls(piece("{}", "a", index=0, **A), piece("[", "b", index=0, **B), piece("]", index=0)),
    ),
    "the id before the name": chunks(
        {"reasoning": "Hm"},
        *calls(piece(None, index=0, **A), piece("{", "a", index=0), piece("}", index=0)),
        *calls(piece("", index=1, **B), piece("[]", "b", index=1)),
    ),
    "no index": chunks(
        {"reasoning_content": "Hm"}, *calls(piece("{", "a", **A), piece("}"), piece("[]", "b", **B))
    ),
}


@pytest.mark.parametrize("reply", REPLIES)
def test_calls_and_thinking_come_out_in_one_shape(reply):
    function = {"name": "a", "arguments": '{"x":1}'}
    past = {"role": "assistant", "content": "", "tool_calls": [{**A, "function": function}]}
    request = {"messages": [*user("Go"), past], "tools": [LAMP], "reasoning_effort": "low"}
    with mock_upstream(usual=REPLIES[reply]) as upstream, in_front_of(upstream.url) as client:
        for choice in (client.choice(**request), *streamed(client, **request)["choices"]):
            assert gist(choice) == ("Hm", "", [("a", "{}"), ("b", "[]")], "tool_calls")
            assert [each["id"] for each in choice["message"]["tool_calls"]] == ["1", "2"]
        assert request.items() <= upstream.seen[0].body.items()
        client.reply(messages=user("Go"), tools=[], parallel_tool_calls=False)
        assert not upstream.seen[-1].body.keys() & {"tools", "parallel_tool_calls"}


def test_prose_never_passes_for_a_call():
    prose = chunks({"content": "Hi"})
    with mock_upstream(usual=prose) as upstream, in_front_of(upstream.url) as client:
        assert gist(client.choice(messages=user("Go"), tools=[LAMP])) == ("", "Hi", [], "stop")
        assert client.error(messages=user("Go"), tool_choice="required")["param"] == "tool_choice"


def test_llama_server_is_asked_for_a_named_tool_in_its_own_terms():
    choice = {"type": "function", "function": {"name": "note"}}
    with (
        mock_upstream(usual=REPLIES["whole"], owner="llamacpp") as upstream,
        in_front_of(upstream.url) as client,
    ):
        client.reply(messages=user("Go"), tools=[LAMP, NOTE], tool_choice=choice)
    wanted = {"tools": [NOTE], "tool_choice": "required", "parallel_tool_calls": False}
    assert wanted.items() <= upstream.seen[0].body.items()


@pytest.mark.parametrize(
    ("status", "words"), [(501, "no embeddings"), (500, "too large to process")]
)
def test_llama_servers_refusals_are_the_clients_to_mend(status, words):
    refusing = answering(status, {"error": {"message": words}})
    with mock_upstream(usual=refusing) as upstream, in_front_of(upstream.url) as client:
        response = client.http.post("/v1/embeddings", json={"input": "a"})
    assert (response.status_code, words in response.text, len(upstream.seen)) == (400, True, 1)

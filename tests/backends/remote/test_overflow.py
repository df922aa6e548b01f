"""A remote model answers a long prompt, or a long `max_tokens`, as a local one does."""

import pytest

from tests.support.engines import in_front_of
from tests.support.server import user
from tests.support.upstream import USAGE, answering, mock_upstream

ASKED = {"model": "m", "max_tokens": 32_000, "messages": user("Go")}
SAID = {"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
HI = answering(200, {"choices": [SAID], "usage": USAGE})


def refusing(message):
    return answering(400, {"error": {"message": message, "type": "BadRequestError", "code": 400}})


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 4096 tokens. However, your request has 5000 input",
        "request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it",
        "The input (5000 tokens) is longer than the model's context length (4096 tokens).",
    ],
    ids=["vllm", "llama_server", "sglang"],
)
def test_each_servers_overflow_is_recognised(message):
    with mock_upstream(usual=refusing(message)) as mock, in_front_of(mock.url) as client:
        assert client.error(**ASKED)["code"] == "context_length_exceeded"
        error = client.http.post("/v1/messages", json=ASKED).json()["error"]
    assert error["message"] == "prompt is too long: 5000 tokens > 4096 maximum"


def test_a_reply_that_cannot_fit_runs_to_the_end_of_the_context():
    too_large = refusing("'max_tokens' or 'max_completion_tokens' is too large: 32000.")
    with mock_upstream(too_large, HI, owner="vllm") as mock, in_front_of(mock.url) as client:
        assert client.http.post("/v1/messages", json=ASKED).json()["content"][0]["text"] == "Hi"
    assert [32_000 in it.body.values() for it in mock.seen] == [True, False]


def test_a_late_system_message_becomes_the_users():
    system = [{"role": "system", "content": "Be."}]
    with mock_upstream(HI, owner="vllm") as mock, in_front_of(mock.url) as client:
        client.reply(messages=[*system, *system, *user("Go"), *system])
    first = {"role": "system", "content": "Be.\n\nBe."}
    assert mock.seen[0].body["messages"] == [first, *user("Go"), *user("Be.")]

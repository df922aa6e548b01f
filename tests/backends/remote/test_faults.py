"""Whatever an upstream does, the client gets a true reply or a clear error, and no secret."""

import socket
import time
from contextlib import ExitStack
from email.utils import formatdate

import openai
import pytest

from gateway_remote import upstream as upstream_module
from tests.support.engines import in_front_of
from tests.support.server import RAW_HEAD, error_in, text_of, wait_until
from tests.support.upstream import DONE, answering, chunk, cut, mock_upstream, stall, streaming

KEY = "sk-upstream-secret"
ASK = {"prompt": "Go"}


@pytest.fixture
def facing(monkeypatch):
    """A client of a gateway, and the mock behind it."""
    monkeypatch.setattr(upstream_module, "FIRST_BACKOFF_SECONDS", 0.02)
    with ExitStack() as stack:

        def start(*acts, **options):
            mock = stack.enter_context(mock_upstream(*acts))
            return stack.enter_context(in_front_of(mock.url, **{"api_key": KEY} | options)), mock

        yield start


def test_a_server_that_is_down_does_not_stop_start_up_and_is_not_named(facing):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        port = silent.getsockname()[1]
        for options in ({}, {"profile": "vllm", "model": "x"}):
            with in_front_of(f"http://127.0.0.1:{port}/v1", **options) as client:
                error = client.error(502, **ASK, stream=True)
            assert error["message"] == "The upstream server cannot be reached."


@pytest.mark.parametrize("fault", [answering(500, {}), answering(429, {}), cut], ids=range(3))
def test_a_fault_before_the_first_byte_is_retried_with_backoff(facing, fault):
    client, mock = facing(fault, fault)
    assert text_of(client.chunks(**ASK)) == "Hello"
    first, second, third = (each.at for each in mock.seen)
    assert second - first >= 0.01
    assert third - second >= 0.02


@pytest.mark.parametrize(("status", "ours"), [(429, 429), (500, 502), (503, 503)])
def test_retries_stop_at_their_limit(facing, status, ours):
    client, mock = facing(*[answering(status, {"error": "/srv/private"})] * 5, retries=1)
    error = client.error(ours, **ASK)
    assert (error["code"], len(mock.seen)) == ("upstream_error", 2)
    assert "private" not in error["message"]


def test_a_short_retry_after_is_waited_for_and_a_long_one_is_passed_on(facing):
    later = formatdate(time.time() + 600, usegmt=True)
    client, mock = facing(answering(429, {}, retry_after=0.4))
    assert client.text(**ASK) == "Hello"
    assert mock.seen[1].at - mock.seen[0].at >= 0.4
    for value in (600, later):
        mock.acts.append(answering(429, {}, retry_after=value))
        response = client.post(ASK)
        assert error_in(response, 429)["type"] == "rate_limit_error"
        assert 500 < int(response.headers["retry-after"]) <= 600
    assert len(mock.seen) == 4


@pytest.mark.parametrize("nested", [True, False])
def test_a_refusal_keeps_its_words_and_loses_its_secrets(facing, nested, caplog):
    client, mock = facing()
    error = {"message": f"Too long for {KEY} at {mock.url}", "param": "prompt", "code": 400}
    mock.acts += [answering(400, {"error": error} if nested else error), answering(401, error)]
    refused, denied = client.error(**ASK, stream=True), client.error(502, **ASK)
    assert refused["message"].endswith("Too long for *** at http://***/v1")
    assert (refused["param"], len(mock.seen)) == ("prompt", 2)
    assert denied["message"] == "The upstream server refused this gateway's key."
    assert KEY not in caplog.text


def test_a_redirect_is_not_followed(facing):
    with mock_upstream() as elsewhere:
        client, _ = facing(answering(307, {}, location=f"{elsewhere.url}/completions"))
        assert "307" in client.error(502, **ASK)["message"]
    assert not elsewhere.seen


def test_a_stall_ends_at_the_timeout_and_is_not_retried(facing):
    client, mock = facing(stall, read_seconds=0.2)
    assert "stalled" in client.error(504, **ASK, stream=True)["message"]
    wait_until(lambda: mock.seen[0].left)
    assert len(mock.seen) == 1


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ([cut], "broke off"),
        ([stall], "stalled"),
        ([], "broke off"),
        ([DONE], "broke off"),
        ([b"data: {not json\n\n"], "malformed"),
        ([b"data: \xff\n\n"], "malformed"),
        ([[1, 2]], "malformed"),
        ([{"choices": [{"text": 5}]}], "malformed"),
        ([chunk("x", index=7)], "malformed"),
        ([{"error": {"message": KEY}}], "failed in mid-reply"),
        ([chunk("", "abort")], "gave up"),
    ],
    ids=range(11),
)
def test_a_stream_that_goes_wrong_ends_in_an_error_and_is_never_restarted(facing, ending, words):
    client, mock = facing(streaming(chunk("Hel"), *ending), read_seconds=0.5)
    stream = client.sdk.completions.create(model="m", stream=True, **ASK)
    assert next(stream).choices[0].text == "Hel"
    with pytest.raises(openai.APIError, match=words) as caught:
        next(stream)
    assert KEY not in caught.value.message
    assert len(mock.seen) == 1
    assert client.text(**ASK) == "Hello"


@pytest.mark.parametrize("body", [b"<html>", {}, chunk("unfinished"), []], ids=range(4))
def test_a_whole_reply_that_makes_no_sense_is_an_error(facing, body):
    assert facing(answering(200, body))[0].error(502, **ASK)["code"] == "upstream_error"


def test_logprobs_that_the_server_leaves_out_are_an_error(facing):
    assert "logprobs" in facing()[0].error(502, **ASK, logprobs=1)["message"]


def test_events_are_read_however_they_are_cut(facing):
    wire = (
        ': ping\r\n\r\nevent: x\r\ndata:{"choices": [{"text": "é\u2028b",\r\n'
        'data: "finish_reason": "stop"}]}\r\n\r\ndata: [DONE]\n\n'
    ).encode()
    client, _ = facing(streaming(*(bytes([byte]) for byte in wire)))
    assert text_of(client.chunks(**ASK)) == "é\u2028b"


@pytest.mark.parametrize("act", [stall, streaming(chunk("a"), stall)], ids=["waiting", "streaming"])
def test_a_disconnect_is_passed_upstream(facing, act):
    client, mock = facing(act)
    body = b'{"prompt": "Go", "stream": true}'
    with socket.create_connection(("127.0.0.1", client.http.base_url.port)) as connection:
        connection.sendall(RAW_HEAD % len(body) + body)
        wait_until(lambda: mock.seen)
    wait_until(lambda: mock.seen[0].left)


@pytest.mark.parametrize("key", [KEY, None])
def test_nothing_of_the_clients_but_the_request_goes_upstream(facing, key):
    client, mock = facing(api_key=key)
    headers = {"authorization": "Bearer mine", "cookie": "mine", "x-api-key": "mine"}
    assert client.http.post("/v1/completions?to=mine", json=ASK, headers=headers).is_success
    [seen] = mock.seen
    assert "mine" not in f"{seen.path}{seen.headers}{seen.body}"
    assert seen.headers["authorization"] == (key and f"Bearer {key}")
    assert client.error(**ASK, api_base=mock.url)["param"] == "api_base"
    assert client.error(404, **ASK, model=mock.url)["param"] == "model"


def test_a_connection_is_used_again(facing):
    client, mock = facing()
    for _ in range(3):
        client.chunks(**ASK)
        client.reply(**ASK)
    assert len({each.connection for each in mock.seen}) == 1


@pytest.mark.parametrize("ending", [cut, stall])
def test_a_fault_after_the_last_event_loses_nothing(facing, ending):
    client, _ = facing(streaming(chunk("Whole", "stop"), DONE, ending))
    assert text_of(client.chunks(**ASK)) == "Whole"


def test_a_key_in_the_url_is_scrubbed_as_it_was_sent():
    def quoting(handler):
        answering(400, {"message": handler.path})(handler)

    with mock_upstream(quoting) as mock, in_front_of(f"{mock.url}?key=abcdefg%2Bh") as client:
        assert client.error(**ASK)["message"].endswith("/v1/completions?key=***")


@pytest.mark.parametrize(
    ("status", "kind", "block", "words"),
    [
        (200, "text/event-stream", b"a" * 2**16, "event_bytes"),
        (200, "text/event-stream", b"data: %b\n" % (b"a" * 2**16), "event_bytes"),
        (200, "application/json", b" " * 2**16, "reply_bytes"),
        (400, "application/json", b"a" * 2**16, "answered 400"),
        (500, "text/html", b"a" * 2**16, "answered 500"),
    ],
    ids=["line", "event", "reply", "refusal", "error"],
)
def test_an_endless_answer_is_cut_off_with_a_502(facing, status, kind, block, words):
    sent = []

    def endless(handler):
        handler.begin(status, content_type=kind, content_length=10**10)
        while len(sent) < 3000:
            sent.append(handler.wfile.write(block))

    client, _ = facing(endless, reply_bytes=2**20, event_bytes=2**20)
    assert words in client.error(502, **ASK)["message"]
    assert sum(sent) < 2**25
    assert client.text(**ASK) == "Hello"

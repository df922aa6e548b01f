"""Images in the engine: where they go, what is cached, and who waits for the encoder."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import pytest

from gateway.testing import check
from gateway.testing.scripted import ScriptedBackend
from tests.support.agents import HERMES, LAMP
from tests.support.schemas import record, response_format
from tests.support.seeing import Seeing, letters, showing
from tests.support.server import user, wait_until

FEATURES = [
    {"seed": 1, "n": 2, "logprobs": True},
    {"use_beam_search": True, "n": 2},
    {"temperature": 0, **response_format(record(a={"enum": ["x", "y"]}))},
    {"temperature": 0, "tools": [LAMP], "tool_choice": "required"},
    {"seed": 1, "guidance_scale": 2, "negative_prompt": "No", "bad_words": ["a"]},
    {"seed": 1, "token_healing": True, "continue_final_message": True},
]


@pytest.mark.parametrize("capacity", [{}, {"can_trim": False}, {"batch_tokens": 8, "length": 11}])
def test_an_image_combines_with_every_feature_as_the_text_that_it_reads_as(serve, capacity):
    client, length = (
        serve(Seeing(**capacity), model={"chat_template": HERMES}),
        capacity.get("length", 3),
    )
    messages = showing("Look: ", letters("ab"), letters("c"), "What?")
    text = user(f"Look: [{'a' * length}{'b' * length}][{'c' * length}]What?")
    for fields in FEATURES:
        seen, read = (client.reply(messages=it, max_tokens=12, **fields) for it in (messages, text))
        for reply in seen, read:
            del reply["usage"]["prompt_tokens_details"]
            for call in reply["choices"][0]["message"].get("tool_calls", ()):
                del call["id"]
        assert (seen["choices"], seen["usage"]) == (read["choices"], read["usage"])
    assert client.runner.vision.events.count("tile") == 3


def test_a_picture_is_encoded_and_prefilled_once_for_a_key_and_never_taken_for_another(serve):
    client = serve(Seeing(), server={"api_keys": ["a", "b"]}).with_key("a")
    vision = client.runner.vision

    def cached(*parts):
        usage = client.reply(messages=showing(*parts), max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"], vision.events.count("tile")

    assert cached(letters("ab"), "One") == (0, 2)
    assert cached(letters("ab"), "Two") == (len("user: [aaabbb]"), 2)
    assert cached("Three", letters("ab")) == (len("user: "), 2)
    assert len(vision.seen) == 1
    assert cached(letters("ac"), "Two") == (len("user: ["), 4)
    assert "[aaaccc]" in client.runner.last_read()
    client.with_key("b")
    assert cached(letters("ab"), "Two") == (0, 6)


def test_a_stream_waits_for_one_tile_at_most_and_a_bidirectional_one_is_fed_whole(serve):
    client = serve(Seeing(length=20, is_bidirectional=True, delay=0.002))
    with client.unread(prompt="Go", max_tokens=8000, stream=True), ThreadPoolExecutor() as pool:
        wait_until(lambda: client.runner.batches)
        asked = [showing(letters(text), "Hm") for text in ("abcd", "efgh", "ijkl")]
        assert all(pool.map(lambda it: client.text(messages=it, max_tokens=1), asked))
        batches = list(client.runner.batches)
    assert ("tile", "tile") not in pairwise(client.runner.vision.events)
    assert [len(feed.tokens) for batch in batches for feed in batch if feed.tile] == [20] * 12
    assert all(any(feed.sequence == 0 for feed in batch) for batch in batches)
    client = serve(Seeing(length=33, is_bidirectional=True))
    assert "batch_tokens" in client.error(messages=showing(letters("a")))["message"]


def test_no_file_is_decoded_on_the_engines_thread_or_for_a_client_that_has_left(serve):
    client, threads, may_go = serve(Seeing()), [], threading.Event()
    split = client.runner.vision.split

    def noted(*arguments):
        threads.append(threading.current_thread().name)
        may_go.wait()
        return split(*arguments)

    client.runner.vision.split = noted
    with client.unread(messages=showing(*map(letters, "abcdefgh"))):
        wait_until(lambda: threads)
    wait_until(lambda: 'outcome="left"} 1' in client.http.get("/metrics").text)
    may_go.set()
    client.text(messages=showing(*map(letters, "ijklmn")), max_tokens=1)
    assert "[iii][jjj][kkk][lll][mmm][nnn]" in client.runner.last_read()
    assert "gateway-engine" not in threads
    assert "gateway-image" in threads
    assert {chr(pixels[0, 0, 0]) for pixels in client.runner.vision.seen} == {*"aijklmn"}


def test_echo_repeats_only_the_text_around_an_image(serve):
    asked = {"echo": True, "add_generation_prompt": False, "max_tokens": 1}
    assert serve(Seeing()).text(messages=showing("x", letters("a"), "z"), **asked)[:2] == "xz"


def test_a_failing_encoder_or_too_many_tiles_harm_no_other_request(serve):
    client = serve(Seeing(context_length=64))
    error = client.error(messages=showing(*(letters(letter * 9) for letter in "abcdefgh")))
    assert (error["code"], len(client.runner.vision.seen)) == ("context_length_exceeded", 3)
    client.runner.vision.events = None
    client.runner.forward = super(Seeing, client.runner).forward
    assert "backend failed" in client.error(500, messages=showing(letters("z")))["message"]
    assert client.text(messages=user("Go"), max_tokens=1)


def test_the_conformance_suite_finds_a_runner_that_is_blind():
    class Blind(Seeing):
        def forward(self, feeds):
            return super().forward(
                [replace(each, embeddings=None) if each.tile else each for each in feeds]
            )

    for runner, outcome in (Seeing(), "pass"), (Blind(), "fail"):
        report = check("m", backend="scripted", plugins={"scripted": ScriptedBackend(m=runner)})
        assert [it.outcome for it in report.results if "an image" in it.name] == [outcome]

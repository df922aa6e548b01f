"""Banned phrases, judged by a search of the text."""

import random
import zlib

import numpy as np
import pytest

from gateway.testing import ScriptedRunner, saying
from tests.support.agents import THINKER, vocabulary
from tests.support.server import text_of, user

WORDS = ["ab", "bc", "ca", "abc", "cc", "aab", "é"]
TOKENIZER = vocabulary(words=WORDS)
LIKELY = [*b"abc", 0xC3, 0xA9, 256, *range(259, 259 + len(WORDS))]


def overlapping(tokens):
    """Tokens that spell the same letters in many ways, with a control token among them."""
    logits = np.full(len(TOKENIZER.pieces), -30, np.float32)
    logits[LIKELY] = np.random.default_rng(zlib.crc32(str(tokens).encode())).normal(
        size=len(LIKELY)
    )
    return logits


@pytest.mark.parametrize("seed", range(12))
def test_no_phrase_appears_however_it_is_tokenised_or_streamed(serve, seed):
    chance = random.Random(seed)
    client = serve(ScriptedRunner(overlapping, tokenizer=TOKENIZER, can_trim=seed % 4 != 0))
    phrases = ["".join(chance.choices("abcé", k=chance.randint(2, 4))) for _ in range(4)]
    more = chance.choice([{}, {"best_of": 3}, {"use_beam_search": True}, {"stop": "cbc"}])
    body = {"prompt": "Go", "seed": seed, "max_tokens": 40, "n": 2, "bad_words": phrases} | more
    texts = client.texts(**body)
    assert not [(phrase, text) for phrase in phrases for text in texts if phrase in text]
    assert [text_of(client.chunks(**body), index) for index in (0, 1)] == texts
    assert "stop" in more or min(map(len, texts)) > 20


def test_sampling_goes_back_to_the_start_and_leaves_the_rest_alone(serve):
    client = serve(ScriptedRunner(saying("It is a tapestry.")))
    body = {"prompt": "Go", "temperature": 0, "max_tokens": 20, "logprobs": 0}
    choice = client.choice(**body, bad_words=["tapestry"])
    assert choice["text"].startswith("It is a ")
    assert choice["text"][8] != "t"
    assert "".join(choice["logprobs"]["tokens"]) == choice["text"]
    assert client.text(**body, bad_words=["tapir", "y.!"]) == "It is a tapestry."


def test_a_match_that_going_back_revives_is_still_caught(serve):
    def script(tokens):
        logits = saying("acd")(tokens)
        logits[ord("b")] = 30
        return logits

    text = serve(ScriptedRunner(script)).text(prompt="Go", temperature=0, bad_words=["ab", "cd"])
    assert text[0] == "a"
    assert "ab" not in text


@pytest.mark.parametrize("beams", [False, True])
@pytest.mark.parametrize("only", [{"guided_choice": ["north"]}, {"allowed_token_ids": [*b"n"]}])
def test_banning_every_way_on_names_the_field(serve, only, beams):
    error = serve().error(prompt="Go", bad_words=["north", "nn"], use_beam_search=beams, **only)
    assert "bad_words" in error["message"].partition(": ")[0]


@pytest.mark.parametrize("beams", [False, True])
def test_the_markers_around_thinking_are_not_its_text(agent, beams):
    client = agent(THINKER, vocabulary(added=["</think>"]))
    client.say("<think>Hm.</think>Yes.")
    body = {"messages": user("Go"), "temperature": 0, "max_tokens": 20, "use_beam_search": beams}
    message = client.choice(**body, bad_words=["think"])["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Yes.")


def test_rewinding_is_bounded(serve):
    def stubborn(tokens):
        """After any letter, it writes the same seven digits."""
        logits = np.zeros(259, np.float32)
        logits[tokens[-1] + 1 if 48 <= tokens[-1] < 54 else 48] = 50 * (len(tokens) > 2)
        logits[256:] = logits[48:55].min() - 50
        return logits

    client = serve(ScriptedRunner(stubborn))
    phrases = [f"{chr(first)}0123456" for first in range(128)]
    error = client.error(prompt="Go", temperature=0, bad_words=phrases, prompt_lookup=False)
    assert error["param"] == "bad_words"
    assert len(client.runner.fed) < 400

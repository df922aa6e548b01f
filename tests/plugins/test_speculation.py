import random

import numpy as np
import pytest

from gateway.testing.scripted import ScriptedRunner, babble, saying
from gateway_speculation.lookup import PromptLookup
from tests.support.plugins import plugin
from tests.support.schemas import record

TEXT = "The ferry left the harbour at six, when the lamps were still on, with 41 passengers."


def passes(client, **request):
    client.runner.batches.clear()
    return client.reply(**request)["choices"], len(client.runner.batches)


@pytest.mark.parametrize("fields", [{}, {"guided_json": record(quote={"type": "string"})}])
def test_a_quotation_takes_few_passes_and_is_the_same(serve, fields):
    client = serve(ScriptedRunner(saying('{"quote": "', TEXT, '"}'), batch_logits=32))
    request = {"prompt": f"Quote: {TEXT}\n", "max_tokens": 200, "logprobs": 2, "seed": 1, **fields}
    plain, many = passes(client, **request, prompt_lookup=False)
    quick, few = passes(client, **request)
    assert quick == plain
    assert TEXT in quick[0]["text"]
    assert few < many / 3


def two_letters(tokens):
    logits = babble(tokens)
    logits[ord("c") :] = -50
    return logits


@pytest.mark.parametrize("can_trim", [True, False])
def test_drafts_that_often_miss_change_no_sample(serve, can_trim):
    client = serve(ScriptedRunner(two_letters, can_trim=can_trim))
    for seed in range(6):
        request = {
            "prompt": "abab",
            "max_tokens": 40,
            "seed": seed,
            "n": 1 + seed % 2,
            "logprobs": 1,
        }
        request |= {"stop": "bbbbbb", "frequency_penalty": 0.1}
        assert (
            client.reply(**request)["choices"] == passes(client, **request, prompt_lookup=False)[0]
        )


def test_a_plugins_drafter_takes_over_and_is_backed_off_when_it_misses(serve):
    wrong = plugin(gateway_drafter=lambda: lambda ids, most: [ord("!")] * 99)
    client = serve(extra={"wrong": wrong})
    client.reply(prompt="Go", max_tokens=400)
    assert 10 < client.runner.fed.count(ord("!")) <= 2 + 400 * 0.05

    broken = serve(extra={"broken": plugin(gateway_drafter=lambda: lambda ids, most: [10**6])})
    assert "plugin 'broken'" in broken.error(500, prompt="Go")["message"]


def test_the_draft_is_what_followed_the_latest_longest_match():
    chance = random.Random(0)
    for _ in range(100):
        whole, look_up = bytes(chance.choices(b"abc", k=60)), PromptLookup()
        for length in sorted(chance.sample(range(1, 60), 12)):
            text = whole[:length]
            size = max(n for n in range(17) if not n or (n < length and text[-n:] in text[:-1]))
            start = text[:-1].rfind(text[length - size :]) + size
            expected = text[start : start + min(5, size - 1)] if size >= 3 else b""
            assert bytes(look_up(np.array(list(text), np.int32), 5)) == expected


def test_choices_that_share_a_drafter_draft_only_from_their_own_text():
    look_up = PromptLookup()
    texts = [b"Go: abcXYZ abc", b"Go: 123456 abc", b"Go: 1", b"Go: 123456 abc 123"]
    drafts = [bytes(look_up(np.array(list(text), np.int32), 5)) for text in texts]
    assert drafts[:3] == [b"XYZ", b"", b""]
    assert b"456 a".startswith(drafts[3])

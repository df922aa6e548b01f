import random
from collections import Counter

import numpy as np
import pytest

from gateway.testing.scripted import ScriptedRunner, babble, saying
from gateway_speculation import replies
from gateway_speculation.lookup import PromptLookup
from tests.support.plugins import plugin
from tests.support.schemas import record
from tests.support.server import user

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


def test_a_lookup_finds_the_latest_longest_match():
    chance = random.Random(0)
    for _ in range(100):
        whole, lookup = bytes(chance.choices(b"abc", k=60)), PromptLookup()
        for length in sorted(chance.sample(range(1, 60), 12)):
            text = whole[:length]
            size = max(n for n in range(17) if not n or (n < length and text[-n:] in text[:-1]))
            start = text[:-1].rfind(text[length - size :]) + size
            expected = (size, start) if size >= 3 else (0, 0)
            assert lookup.match(np.array(list(text), np.int32)) == expected
            lookup.match(np.array(list(text + b"xy"), np.int32))  # A draft that is then rejected.


def oracle(text):
    """A drafter that knows the reply."""
    return plugin(gateway_drafter=lambda: lambda ids, most: list(text.encode()[len(ids) - 2 :]))


@pytest.mark.parametrize(
    ("cost", "usual"),
    [
        (lambda size: 1.0 if size <= 4 else 3.0 * size, 4),
        (lambda size: {1: 1.0, 2: 1.5, 3: 1.9, 4: 1.45, 5: 2.0}.get(size, 0.5 * size), 4),
        (lambda size: 3.0**size, 1),
    ],
    ids=["one step", "a dip", "steep"],
)
def test_passes_settle_at_the_size_that_the_measured_costs_favour(serve, cost, usual):
    client = serve(
        ScriptedRunner(saying(TEXT * 8), batch_logits=16), extra={"it": oracle(TEXT * 8)}
    )
    client.runner.cost = cost
    assert client.text(prompt="Go", max_tokens=600, temperature=0) == (TEXT * 8)[:600]
    sizes = Counter(len(batch[0].tokens) for batch in client.runner.batches[-50:])
    assert sizes[usual] > 40, sizes


@pytest.mark.parametrize(("slope", "drafts"), [(0.001, True), (10, False)], ids=["GPU", "CPU"])
def test_a_large_batch_gets_drafts_where_they_cost_little(serve, slope, drafts):
    runner = ScriptedRunner(saying(TEXT * 3), batch_logits=128, batch_tokens=128, sequences=16)
    runner.cost = lambda size: 1 + slope * size**1.2
    client = serve(runner, extra={"it": oracle(TEXT * 3)})
    client.reply(prompt=["Go"] * 12, max_tokens=200, temperature=0)
    feeds = [feed for batch in runner.batches for feed in batch]
    assert (len(feeds) < 12 * 200 / 4, len(feeds) > 12 * 200 * 0.8) == (drafts, not drafts)


def test_a_prediction_is_a_draft_and_is_counted_as_openai_does(serve):
    reply = TEXT.replace("six", "ten")
    client = serve(ScriptedRunner(saying(reply), batch_logits=32))
    request = {"messages": user("Go"), "temperature": 0, "logprobs": True}
    plain, many = passes(client, **request)
    prediction = {"type": "content", "content": [{"type": "text", "text": TEXT}]}
    quick, few = passes(client, **request, prediction=prediction)
    assert quick == plain
    assert few < many / 4
    usage = client.sdk.chat.completions.create(
        model="default", **request, prediction=prediction
    ).usage
    details = usage.completion_tokens_details
    assert details.accepted_prediction_tokens == len(TEXT) - 3
    assert details.rejected_prediction_tokens == 3
    assert usage.completion_tokens == len(reply) + 1 + 3
    error = client.error(**request, prediction={"type": "content", "content": 1})
    assert error["param"].startswith("prediction")


def test_only_what_a_pass_has_checked_is_counted_as_rejected(serve):
    client = serve(ScriptedRunner(saying(TEXT), batch_logits=32))
    prediction = {"type": "content", "content": TEXT}
    request = {"messages": user("Go"), "temperature": 0, "max_tokens": 30, "prediction": prediction}
    for beams in ({"use_beam_search": True}, {}):
        usage = client.reply(**request, **beams)["usage"]
        assert usage["completion_tokens"] == 30


@pytest.mark.parametrize(
    "shape", [{}, {"can_trim": False, "can_save": True}], ids=["plain", "hybrid"]
)
@pytest.mark.parametrize(
    "fields",
    [{"guidance_scale": 1.5, "negative_prompt": "No"}, {"contrast_model": "small"}],
    ids=["guidance", "contrast"],
)
def test_companions_check_drafts_and_jump_forward(serve, fields, shape):
    def start(**model):
        client = serve(
            ScriptedRunner(saying(TEXT), batch_logits=32, **shape),
            model=model,
            others={"small": {"lazy": True}},
        )
        client.runners["small"].__init__(babble, **shape)
        return client

    slow, quick = start(jump_forward=False), start()
    for own in (
        {"prompt": f"Quote: {TEXT}\n"},
        {"prompt": "Go", "guided_regex": "(.[a-c]xxxxxxxxxxxx){6}"},
    ):
        request = {"max_tokens": 90, "logprobs": 2, "seed": 1, **fields, **own}
        plain, many = passes(slow, **request, prompt_lookup=False)
        found, few = passes(quick, **request, prompt_lookup="Quote" in own["prompt"])
        assert (found, few < many / 2) == (plain, True)


@pytest.mark.parametrize("undo_tokens", [0, 3])
def test_a_hybrids_next_turn_reuses_a_reply_that_ended_in_a_rejected_draft(serve, undo_tokens):
    hybrid = {"can_trim": False, "can_save": True, "undo_tokens": undo_tokens}
    client, prompt = serve(ScriptedRunner(saying(TEXT[:-9]), **hybrid)), f"Quote: {TEXT}\n"
    said = client.text(prompt=prompt, max_tokens=200, temperature=0)
    assert len(client.runner.batches) < len(said) / 2
    usage = client.reply(prompt=f"{prompt}{said}More", max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= len(prompt + said) - 8


def test_an_earlier_reply_drafts_only_within_its_cache_scope(serve):
    client = serve(ScriptedRunner(saying(TEXT), batch_logits=32), server={"api_keys": ["a", "b"]})

    def fed(key, prompt, **fields):
        client.runner.batches.clear()
        assert client.with_key(key).text(prompt=prompt, max_tokens=200, seed=1, **fields) == TEXT
        return len(client.runner.batches)

    first = fed("a", "1")
    assert fed("a", "2") < first / 4
    unaided = [fed("b", "3"), fed("a", "4", cache_salt="s"), fed("a", "5", prompt_lookup=False)]
    assert min(unaided) > first * 0.9


def test_earlier_replies_give_the_longer_match_and_the_oldest_are_dropped(monkeypatch):
    monkeypatch.setattr(replies, "TOKENS_IN_A_HALF", 200)
    store = replies.EarlierReplies()
    store.add("", [*b"the red lamp is on"])
    store.add("", [*b"a green lamp was off"])
    assert store.match("", [*b"red lamp "], 9) == (9, [*b"is on"])
    assert store.match("", [*b"my lamp "], 3) == (6, [*b"was"])
    for number in range(20):
        store.add(str(number), [*b"x" * 20])
    assert store.match("", [*b"red lamp "], 9) == (0, [])

"""The scheduler, driven step by step, with no thread."""

import copy
import random
from collections import Counter

import numpy as np
import pytest

from gateway import Delta
from gateway.events import Progress
from gateway.testing.scripted import END, ScriptedRunner, babble
from tests.support.scheduling import (
    ended,
    finish,
    make_request,
    outcome,
    run,
    scheduler_for,
    set_paused,
)


def sometimes_ending(tokens):
    logits = babble(tokens)
    logits[END] = 2
    return logits


@pytest.mark.parametrize("can_trim", [True, False])
@pytest.mark.parametrize("seed", range(24))
def test_any_traffic_in_a_tiny_cache_leaves_each_reply_as_it_is_alone(seed, can_trim):
    chance = random.Random(seed)
    runner = ScriptedRunner(
        sometimes_ending,
        context_length=48,
        tokens=chance.choice([48, 64, 150]),
        sequences=chance.choice([2, 3, 6]),
        batch_tokens=chance.choice([1, 5, 32]),
        batch_logits=chance.choice([1, 3, 8]),
        can_trim=can_trim,
        can_save=seed % 3 > 0,
        undo_tokens=5 * (seed % 3 == 2 and not can_trim),
    )
    scheduler = scheduler_for(runner)
    prefixes = [chance.choices(b"ab", k=24) for _ in range(2)]
    kept = []
    for _ in range(14):
        prompt = chance.choice(prefixes)[: chance.randint(1, 24)] + chance.choices(
            b"xy", k=chance.randint(0, 3)
        )
        fields = {"seed": chance.randrange(9), "score": chance.random() < 0.3}
        if not fields["score"] and chance.random() < 0.2:
            fields["rows"] = True
        if not can_trim:
            fields["stable_length"] = chance.randrange(len(prompt))
        if chance.random() < 0.25:
            fields |= {"beams": True, "n": 2, "max_tokens": chance.randint(1, 9)}
        else:
            fields |= {"n": chance.choice([1, 1, 2, 7]), "max_tokens": chance.randint(1, 20)}
        if ahead := chance.random() < 0.4:
            fields["logit_bias"] = {ord("a"): 6}
        fields |= {"key": chance.choice("abc"), "request_id": chance.choice([None, "batch"])}
        request = make_request(runner, prompt, ahead=ahead, **fields)
        scheduler.add(request)
        kept.append((request, prompt, fields))
        for _ in range(chance.randrange(12)):
            set_paused(scheduler, chance.choice(kept)[0], chance.random() < 0.3)
            scheduler.step()
        if chance.random() < 0.2:
            scheduler.cancel(kept.pop(chance.randrange(len(kept)))[0])
    for request, _, _ in kept:
        set_paused(scheduler, request, False)
    finish(scheduler, *(request for request, _, _ in kept))

    for request, prompt, fields in kept:
        roomy = ScriptedRunner(sometimes_ending)
        alone = make_request(roomy, prompt, **fields)
        run(scheduler_for(roomy), alone)
        assert outcome(request) == outcome(alone)

    # Nothing has leaked if a request that needs every sequence and every position still runs.
    count = runner.capacity.sequences
    last = make_request(runner, list(b"z" * (48 - count)), n=count, max_tokens=2)
    run(scheduler, last)
    assert outcome(last)
    assert scheduler._cache.used == runner.cells_used
    assert not scheduler._cache._live
    scheduler._cache.make_room(runner.capacity.tokens)
    assert runner.cells_used == 0


def test_greedy_output_follows_the_script():
    runner = ScriptedRunner(batch_tokens=4)
    request = make_request(runner, list(b"a long prompt"), temperature=0)
    run(scheduler_for(runner), request)
    tokens = list(b"a long prompt")
    for _ in range(8):
        tokens.append(int(np.argmax(babble(tokens))))
    assert "".join(delta.text for delta in outcome(request)[1]) == bytes(tokens[-8:]).decode()


def test_choices_share_one_prefill_and_then_step_together():
    runner = ScriptedRunner()
    run(scheduler_for(runner), make_request(runner, list(b"x" * 30), n=4, max_tokens=5))
    assert [sum(len(feed.tokens) for feed in batch) for batch in runner.batches] == [30, 4, 4, 4, 4]


def test_a_newcomer_joins_the_running_batch():
    runner = ScriptedRunner()
    scheduler = scheduler_for(runner)
    scheduler.add(make_request(runner, list(b"first")))
    scheduler.step()
    scheduler.add(make_request(runner, list(b"second")))
    scheduler.step()
    assert sorted(len(feed.tokens) for feed in runner.batches[-1]) == [1, 6]


def test_streams_and_short_prompts_pass_a_long_prompt():
    runner = ScriptedRunner()
    scheduler = scheduler_for(runner)
    long, short = make_request(runner, list(b"x" * 2000)), make_request(runner, list(b"hi"))
    scheduler.add(long)
    scheduler.step()
    run(scheduler, short)
    assert len(runner.batches) == 1 + 8
    assert {type(event) for event in long.outbox} == {Progress}


def test_a_long_prompt_is_not_starved_by_short_ones():
    runner = ScriptedRunner()
    scheduler = scheduler_for(runner)
    long = make_request(runner, list(b"x" * 200), max_tokens=1)
    scheduler.add(long)
    for number in range(100):
        scheduler.add(make_request(runner, [number] * 32, max_tokens=1))
        scheduler.step()
    assert ended(long)


def test_finished_choices_free_their_sequences():
    def script(tokens):
        logits = babble(tokens)
        logits[END] = 5 if len(tokens) == 3 else -50
        return logits

    runner = ScriptedRunner(script)
    scheduler = scheduler_for(runner)
    wide, late = (
        make_request(runner, list(b"Go"), n=8, max_tokens=100),
        make_request(runner, list(b"Late")),
    )
    scheduler.add(wide)
    run(scheduler, late)
    assert not ended(wide)


def test_a_request_with_many_prompts_takes_turns_with_the_others():
    runner = ScriptedRunner()
    scheduler = scheduler_for(runner)
    batch = [make_request(runner, [number], request_id="batch") for number in range(100)]
    for request in batch:
        scheduler.add(request)
    scheduler.step()
    run(scheduler, make_request(runner, list(b"Late")))
    assert sum(map(ended, batch)) < 16


@pytest.mark.parametrize("request_id", [None, "batch"])
@pytest.mark.parametrize(
    ("capacity", "length"), [({}, 1), ({"context_length": 410, "tokens": 410}, 30)]
)
def test_another_keys_token_does_not_wait_for_long_prompts(request_id, capacity, length):
    runner = ScriptedRunner(**capacity)
    scheduler = scheduler_for(runner)
    many = [make_request(runner, [n] * 200, key="a", request_id=request_id) for n in range(64)]
    for request in many:
        scheduler.add(request)
    scheduler.step()
    run(scheduler, make_request(runner, b"x" * length, key="b", max_tokens=1))
    assert len(runner.batches) <= 3
    finish(scheduler, *many)


def test_keys_get_equal_shares_however_they_split_their_requests():
    runner = ScriptedRunner(sequences=6)
    scheduler, long = scheduler_for(runner), {"max_tokens": 100}
    requests = [make_request(runner, [n], key="singles", **long) for n in range(9)]
    requests += [make_request(runner, [n], key="batch", request_id="b", **long) for n in range(9)]
    requests += [make_request(runner, [n], key="wide", n=2, **long) for n in range(9)]
    for request in requests:
        scheduler.add(request)
        scheduler.step()
    shares = Counter(each.key for each in scheduler._running for _ in range(each.driver.width))
    assert shares == {"singles": 2, "batch": 2, "wide": 2}


def test_paused_requests_use_none_of_their_keys_share():
    runner = ScriptedRunner(sequences=4)
    scheduler = scheduler_for(runner)
    for number in range(4):
        scheduler.add(paused := make_request(runner, [number], key="a", max_tokens=100))
        scheduler.step()
        set_paused(scheduler, paused, True)
    for number in range(64):
        scheduler.add(make_request(runner, [number], key="b"))
    scheduler.step()
    run(scheduler, make_request(runner, b"x", key="a", max_tokens=1))
    assert len(runner.batches) == 4 + 1 + 1


@pytest.mark.parametrize(("key", "request_id"), [("b", None), ("a", "batch")])
def test_a_trickle_of_small_requests_does_not_have_a_long_prompt_prefill_for_ever(key, request_id):
    runner = ScriptedRunner(sequences=4)
    scheduler, fields = (
        scheduler_for(runner),
        {"key": "a", "request_id": request_id, "max_tokens": 300},
    )
    long = [make_request(runner, [number] * 300, **fields) for number in range(4)]
    for request in long:
        scheduler.add(request)
    while not all(map(ended, long)):
        run(scheduler, make_request(runner, b"x", key=key, max_tokens=1))
        for _ in range(20):
            scheduler.step()
    assert len(runner.fed) < 1.2 * 4 * 600


def test_with_one_sequence_keys_alternate():
    runner = ScriptedRunner(sequences=1)
    run(
        scheduler_for(runner),
        *(make_request(runner, key.encode(), key=key, max_tokens=1) for key in "aaaabbcc"),
    )
    assert bytes(runner.fed) == b"abcabcaa"


@pytest.mark.parametrize("keys", ["aaa", "abc", "aba", "abb"])
@pytest.mark.parametrize("lacks", ["sequences", "cache"])
def test_small_requests_pass_one_that_waits_and_do_not_delay_it(keys, lacks):
    runner = ScriptedRunner(context_length=200, tokens=200, batch_tokens=200)
    scheduler = scheduler_for(runner)
    scheduler.add(first := make_request(runner, b"x" * 50, key=keys[0], max_tokens=30))
    scheduler.step()
    size = {"beams": True, "n": 8} if lacks == "sequences" else {}
    prompt = b"y" * (1 if size else 190)
    scheduler.add(wide := make_request(runner, prompt, key=keys[1], **size))
    small = []
    while not ended(first):
        scheduler.add(request := make_request(runner, [len(small)], key=keys[2], max_tokens=5))
        small.append(request)
        scheduler.step()
    assert (sum(map(ended, small)) > 20, wide.outbox) == (True, [])
    for _ in range(8):
        scheduler.add(make_request(runner, b"z", key=keys[2], max_tokens=5))
        scheduler.step()
    assert ended(wide)
    finish(scheduler, *small)


def test_a_prefix_is_read_once_even_by_requests_that_arrive_together():
    runner = ScriptedRunner()
    requests = [make_request(runner, [*b"x" * 320, number], max_tokens=1) for number in range(6)]
    run(scheduler_for(runner), *requests)
    assert len(runner.fed) < 320 + 6 * 32
    assert sum(request.outbox[-1].cached_tokens for request in requests) == 6 * 321 - len(
        runner.fed
    )


@pytest.mark.parametrize(("can_trim", "expected"), [(True, [0, 9, 5, 10]), (False, [0, 0, 0, 10])])
def test_cached_tokens_count_the_longest_prefix_that_can_be_reused(can_trim, expected):
    runner = ScriptedRunner(can_trim=can_trim)
    scheduler = scheduler_for(runner)
    cached = []
    for prompt in (b"0123456789", b"0123456789", b"01234xxxxx", b"0123456789 and on"):
        request = make_request(
            runner, list(prompt), max_tokens=1, stable_length=None if can_trim else 0
        )
        run(scheduler, request)
        cached.append(request.outbox[-1].cached_tokens)
    assert cached == expected


def test_eviction_takes_the_end_of_the_least_recently_used_prompt():
    runner = ScriptedRunner(context_length=200, tokens=250, batch_tokens=10)
    scheduler = scheduler_for(runner)
    requests = [make_request(runner, [letter] * 100, max_tokens=1) for letter in b"abacab"]
    for request in requests:
        run(scheduler, request)
    # "b" loses 50 tokens to "c".
    assert [request.outbox[-1].cached_tokens for request in requests] == [0, 0, 99, 0, 99, 50]


def test_beams_that_fill_the_cache_end_as_at_the_end_of_the_context():
    runner = ScriptedRunner(context_length=60, tokens=60)
    request = make_request(runner, list(b"x" * 10), beams=True, n=4, max_tokens=50)
    run(scheduler_for(runner), request)
    deltas = outcome(request)[1]
    assert [delta.finish_reason for delta in deltas if delta.finish_reason] == ["length"] * 4
    assert 12 < len(deltas) / 4 < 50


def test_a_search_that_does_not_fit_the_whole_cache_fails_alone():
    runner = ScriptedRunner(context_length=40, tokens=40)
    greedy = make_request(runner, list(b"x" * 35), beams=True, n=8, max_tokens=5)
    other = make_request(runner, list(b"hi"))
    run(scheduler_for(runner), greedy, other)
    assert greedy.outbox[-1].code == "context_length_exceeded"
    assert len(outcome(other)[1]) == 8


def test_deterministic_mode_gives_a_request_the_same_batches_whatever_else_happens():
    runner = ScriptedRunner()
    run(
        scheduler_for(runner, deterministic=True),
        *(make_request(runner, list(b"x" * 40)) for _ in "abc"),
    )
    batches = [[(feed.position, feed.tokens) for feed in batch] for batch in runner.batches]
    assert batches == batches[: len(batches) // 3] * 3
    assert runner.cells_used == 0


def test_long_prompts_share_a_quarter_of_each_pass_while_a_reply_is_waiting():
    runner = ScriptedRunner(batch_tokens=32)
    scheduler = scheduler_for(runner)
    scheduler.add(reply := make_request(runner, list(b"Go"), max_tokens=11))
    scheduler.step()
    run(scheduler, *(make_request(runner, [letter] * 200, max_tokens=1) for letter in b"xy"))
    sizes = [sum(len(feed.tokens) for feed in batch) for batch in runner.batches[1:]]
    assert ended(reply)
    assert sizes == [1 + 8] * 10 + [32] * 10


def test_a_search_that_goes_back_to_an_earlier_branch_does_not_prefill_again():
    class Backtracking:
        width = 1

        def run(self, root, logits, emit):
            for token in b"abcdef":
                branch = copy.deepcopy(root)
                for _ in range(3):
                    branch.append(token, None)
                    yield [branch]
            emit(Delta(0, finish_reason="stop"))

    runner = ScriptedRunner()
    run(scheduler_for(runner), request := make_request(runner, b"x" * 300, search=Backtracking()))
    assert outcome(request)
    assert len(runner.fed) == 300 + 6 * 3


def test_choices_that_take_turns_share_one_prefill_even_without_the_prefix_cache():
    runner = ScriptedRunner(sequences=3)
    request = make_request(runner, b"x" * 300, n=12, max_tokens=5)
    run(scheduler_for(runner, deterministic=True), request)
    assert len(runner.fed) == 300 + 12 * 4


def test_a_request_that_found_no_room_starts_once_it_can_share_a_prefix():
    runner = ScriptedRunner(context_length=100, tokens=100, batch_tokens=64)
    scheduler = scheduler_for(runner)
    first, second = (make_request(runner, b"x" * 60, max_tokens=size) for size in (30, 2))
    scheduler.add(first)
    run(scheduler, second)
    assert len(runner.batches) == 3

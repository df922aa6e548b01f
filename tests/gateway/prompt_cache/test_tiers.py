"""The KV cache, memory and the disk together, under a scheduler that is driven step by step."""

import random
import threading
from contextlib import contextmanager

import pytest

from gateway.engine.kv_cache import swapping
from gateway.prompt_cache import cache, disk
from gateway.prompt_cache.cache import SnapshotCache
from gateway.settings.schema import PromptCacheSettings
from gateway.testing.scripted import ScriptedRunner
from gateway.utils.free_memory import HostMemory
from tests.support.scheduling import (
    ended,
    finish,
    make_request,
    outcome,
    run,
    scheduler_for,
)
from tests.support.server import wait_until

SHAPES = {"plain": {}, "windowed": {"window": 24}, "hybrid": {"can_trim": False}}
on_each_shape = pytest.mark.parametrize("shape", SHAPES)


def saving(shape="plain", **capacity):
    usual = {"context_length": 400, "tokens": 400, "sequences": 3, "can_save": True}
    return ScriptedRunner(**usual | SHAPES[shape] | capacity)


@contextmanager
def scheduling(runner, **settings):
    """On leaving, it saves as the engine does."""
    with SnapshotCache(PromptCacheSettings(**settings)).open("m", runner.fingerprint) as store:
        scheduler = scheduler_for(runner, store)
        scheduler.store = store
        yield scheduler
        while scheduler.swap_out_newest() | store.spill_newest():
            pass


def cached(scheduler, prompt, **fields):
    run(scheduler, request := make_request(scheduler._runner, prompt, max_tokens=3, **fields))
    assert outcome(request)
    return request.outbox[-1].cached_tokens


@on_each_shape
@pytest.mark.parametrize("seed", range(14))
def test_any_traffic_through_the_tiers_leaves_each_reply_as_it_is_alone(seed, shape):
    chance, kept = random.Random(seed), []
    openings = [chance.choices(b"abc", k=chance.randint(70, 150)) for _ in range(3)]
    prompts = list(openings)
    for _ in range(2):  # The second run finds the first one's files.
        runner = saving(
            shape,
            tokens=chance.choice([400, 500, 900]),
            sequences=chance.choice([2, 3, 6]),
            batch_tokens=chance.choice([7, 32, 128]),
            idle_tokens=chance.choice([None, 100]),
            undo_tokens=chance.choice([0, 4]) * (shape == "hybrid"),
        )
        with scheduling(runner, memory_bytes=chance.choice([0, 2000, None])) as scheduler:
            for _ in range(10):
                earlier = chance.choice(prompts)
                prompt = earlier[: chance.choice([300, 300, chance.randint(1, 300)])]
                prompts.append(prompt := prompt + chance.choices(b"xy", k=chance.randint(0, 70)))
                fields = {"seed": chance.randrange(9), "max_tokens": chance.randint(1, 12)}
                fields |= chance.choice([{}, {}, {"n": 3}, {"n": 2, "beams": True}])
                marks = {"stable_length": max(len(prompt) - chance.randint(1, 9), 0)}
                marks["forks"] = (chance.randint(1, len(prompt)),)
                request = make_request(runner, prompt, ahead=seed % 3 == 0, **marks, **fields)
                scheduler.add(request)
                kept.append((request, prompt, fields))
                for _ in range(chance.choice([0, 3, 60])):
                    scheduler.step()
                if chance.random() < 0.1 and not ended(request):
                    scheduler.cancel(kept.pop()[0])
            finish(scheduler, *(request for request, _, _ in kept))
            assert scheduler._cache.used == runner.cells_used
        assert runner.cells_used == 0

    for request, prompt, fields in kept:
        run(
            scheduler_for(roomy := ScriptedRunner()), alone := make_request(roomy, prompt, **fields)
        )
        assert outcome(request) == outcome(alone)


@on_each_shape
@pytest.mark.parametrize("memory_bytes", [None, 0])
def test_conversations_that_take_turns_in_a_small_cache_are_fed_once(shape, memory_bytes):
    runner, prompts = saving(shape), [[letter] * 250 for letter in b"abcd"]
    with scheduling(runner, memory_bytes=memory_bytes) as scheduler:
        for turn in range(3):
            found = [cached(scheduler, prompt + [ord("x")] * 70 * turn) for prompt in prompts]
            assert min(found) >= (249 + 70 * (turn - 1) if turn else 0)


@on_each_shape
def test_a_preempted_request_is_restored_and_not_fed_again(shape):
    runner = saving(shape)
    with scheduling(runner) as scheduler:
        requests = [make_request(runner, [it] * 120, max_tokens=200) for it in b"ab"]
        run(scheduler, *requests)
    assert all(map(outcome, requests))
    assert len(runner.fed) == 2 * (120 + 199)


def test_a_conversations_earlier_turns_leave_no_files_behind(prompts_folder):
    for turn in range(4):
        with scheduling(saving()) as scheduler:
            assert cached(scheduler, [*b"a" * 100, *b"b" * 70 * turn]) >= 70 * turn
    assert len(list(prompts_folder.rglob("*.state"))) == 1


@pytest.mark.parametrize("shape", ["windowed", "hybrid"])
def test_checkpoints_cost_no_sequence_and_come_where_a_prompt_was_seen_to_fork(shape):
    with scheduling(saving(shape, sequences=1), disk=False) as scheduler:
        found = [cached(scheduler, [*b"a" * 200, *[letter] * 30]) for letter in b"xyz"]
    assert found == [0, 24 if shape == "windowed" else 0, 200]


def test_thinning_keeps_the_checkpoint_at_which_a_later_prompt_is_expected_to_fork():
    runner = saving("hybrid", context_length=2000, tokens=2000)
    with scheduling(runner, disk=False) as scheduler:
        for length in (100, *range(200, 1700, 30)):
            cached(scheduler, [1] * (length + 1), forks=(232,))
        [slot] = scheduler._cache._idle.values()
        assert len(slot.checkpoints) == 32
        assert cached(scheduler, [*[1] * 232, 2, 2]) == 230


def test_nothing_is_saved_where_a_prefill_is_quicker(prompts_folder):
    runner = saving()
    runner.cost = lambda tokens: tokens * 1e-12
    with scheduling(runner) as scheduler:
        assert [cached(scheduler, [it] * 397) for it in b"aba"] == [0, 0, 0]
    assert not list(prompts_folder.rglob("*.state"))


def test_snapshots_go_to_disk_when_the_machine_runs_short_of_memory(monkeypatch, prompts_folder):
    with scheduling(saving()) as scheduler:
        assert [cached(scheduler, [it] * 390) for it in b"ab"] == [0, 0]
        assert scheduler.store.size
        monkeypatch.setattr(cache, "host_memory", lambda: HostMemory(2**34, 2**28, 2**28))
        scheduler.store.cache.note_change()
        wait_until(lambda: not scheduler.store.size)
        assert len(list(prompts_folder.rglob("*.state"))) == 1
        cached(scheduler, b"c" * 390)
        assert not scheduler.store.size


@pytest.mark.parametrize("is_stuck", [False, True])
def test_other_requests_run_while_a_file_is_read(monkeypatch, is_stuck):
    with scheduling(saving()) as scheduler:
        cached(scheduler, b"a" * 200)
    may_read, read = threading.Event(), disk.read_snapshot
    monkeypatch.setattr(disk, "read_snapshot", lambda *it: may_read.wait() and read(*it))
    monkeypatch.setattr(swapping, "LEAST_WAIT_SECONDS", 0.2 if is_stuck else 60)
    with scheduling(runner := saving()) as scheduler:
        scheduler.add(waiting := make_request(runner, b"a" * 200))
        assert cached(scheduler, b"other") == 0
        if not is_stuck:
            may_read.set()
        finish(scheduler, waiting)
        may_read.set()
    assert waiting.outbox[-1].cached_tokens == (0 if is_stuck else 199)


@pytest.mark.parametrize("method", ["state_size", "save", "restore", "checkpoint", "roll_back"])
def test_a_runner_that_fails_at_saved_state_still_gives_every_reply(method, caplog):
    def fail(*_):
        raise RuntimeError("No.")

    setattr(runner := saving("hybrid"), method, fail)
    with scheduling(runner) as scheduler:
        for letter in b"aabab":
            run(scheduler, request := make_request(runner, [letter] * 300))
            run(
                scheduler_for(roomy := ScriptedRunner()),
                alone := make_request(roomy, [letter] * 300),
            )
            assert outcome(request) == outcome(alone)
    assert "The backend failed to" in caplog.text

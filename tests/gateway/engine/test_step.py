"""One step: what the runner is asked to sample, and how much work the host does."""

import asyncio
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from gateway import (
    Decoding,
    Delta,
    Generation,
    Logits,
    LogitsProcessor,
    MaskProcessor,
    ModelSettings,
    Sampling,
)
from gateway.engine.inputs.processor import InputProcessor
from gateway.plugins.attribution import AttributedDrafter
from gateway.testing.scripted import PIECES, ScriptedRunner, babble
from gateway_speculation.lookup import PromptLookup
from tests.support.plugins import plugin
from tests.support.scheduling import scheduler_for

VOWELS = np.isin(np.arange(len(PIECES)), list(b"aeiou"))


class VowelMask(MaskProcessor):
    def bitmask(self, branch):
        return np.packbits(VOWELS, bitorder="little")


class VowelFloats(LogitsProcessor):
    def apply(self, logits, branch):
        logits[~VOWELS] = -np.inf


class Recording(ScriptedRunner):
    def __init__(self, **capacity):
        super().__init__(sequences=16, batch_logits=16, **capacity)
        self.calls = []

    def sample_batch(self, draws):
        self.calls.append(draws)
        return super().sample_batch(draws)


def start(runner, scheduler, prompt=b"Go", *processors, drafter=None, logprobs=None, **fields):
    inputs = InputProcessor(
        runner.tokenizer, runner.capacity, ModelSettings(source="it"), scheduler._cache.rollback
    )
    sampling = Sampling(**{"seed": 1, "max_tokens": 6, **fields})
    generation = Generation(tuple(prompt), sampling=sampling, logprobs=logprobs)
    drafter = drafter and AttributedDrafter("test", drafter)
    request = asyncio.run(inputs.make_request(generation, Decoding(processors, drafter=drafter)))
    scheduler.add(request)
    return request


def finish(scheduler):
    while scheduler.gauges()["running"] or scheduler.gauges()["waiting"]:
        scheduler.step()


def whole(request):
    return Delta.join(event for event in request.outbox if isinstance(event, Delta))


def test_one_call_samples_every_row_of_a_pass_whatever_its_fields():
    scheduler = scheduler_for(runner := Recording())
    start(runner, scheduler, b"a", temperature=0)
    start(runner, scheduler, b"b", top_p=0.5, n=3, logprobs=2)
    start(runner, scheduler, b"c", logit_bias={97: 1}, presence_penalty=1, min_tokens=3)
    start(runner, scheduler, b"d", VowelMask(), best_of=2)
    finish(scheduler)
    assert len(runner.batches) == 6
    assert [len(draws) for draws in runner.calls] == [7] * 6
    assert [draw.bitmask is not None for draw in runner.calls[0]] == [False] * 5 + [True] * 2


def test_a_processor_that_edits_floats_takes_only_its_own_row_out_of_the_batch():
    scheduler = scheduler_for(runner := Recording())
    masked = start(runner, scheduler, b"a", VowelMask(), logprobs=2, frequency_penalty=1)
    edited = start(runner, scheduler, b"a", VowelFloats(), logprobs=2, frequency_penalty=1)
    finish(scheduler)
    assert [len(draws) for draws in runner.calls] == [1] * 6
    assert whole(masked) == whole(edited)
    assert set(whole(masked)[0].text) <= set("aeiou")


def test_a_row_that_is_not_numbers_fails_its_own_request_alone():
    def script(tokens):
        return babble(tokens) * (np.nan if tokens[0] == ord("!") else 1)

    scheduler = scheduler_for(runner := ScriptedRunner(script))
    bad, good = start(runner, scheduler, b"!"), start(runner, scheduler)
    finish(scheduler)
    assert "not numbers" in str(bad.outbox[-1])
    assert len(whole(good)[0].text) == 6


@pytest.mark.parametrize("sample_batch", [lambda draws: 1 / 0, lambda draws: []])
def test_a_runner_that_fails_to_sample_fails_that_batch_and_serves_the_next(sample_batch):
    scheduler = scheduler_for(runner := ScriptedRunner())
    failed = start(runner, scheduler)
    runner.sample_batch = sample_batch
    finish(scheduler)
    assert str(failed.outbox[-1]).startswith("The backend failed")
    del runner.sample_batch
    later = start(runner, scheduler)
    finish(scheduler)
    assert len(whole(later)[0].text) == 6


def masking(function):
    processor = type("Mask", (MaskProcessor,), {"bitmask": lambda self, branch: function(branch)})
    return plugin(gateway_logits_processor=lambda: processor())


@pytest.mark.parametrize("fields", [{}, {"temperature": 0}, {"use_beam_search": True}])
def test_masks_intersect_and_none_allows_all(serve, fields):
    early = np.packbits(np.arange(len(PIECES)) < ord("k"), bitorder="little")
    extra = {"a": masking(VowelMask().bitmask), "b": masking(lambda _: early)}
    client = serve(extra=extra | {"c": masking(lambda _: None)})
    assert set(client.text(prompt="Go", max_tokens=60, seed=1, **fields)) == set("aei")


def test_a_mask_may_reuse_one_buffer_for_all_its_forks(serve):
    buffer = np.zeros(len(PIECES) // 8 + 1, np.uint8)

    def same_letter(branch):
        if len(branch.output):
            buffer[:] = np.packbits(np.arange(len(PIECES)) == branch.output[0], bitorder="little")
            return buffer

    texts = serve(extra={"same": masking(same_letter)}).texts(prompt="Go", n=5, seed=1)
    assert len(set(texts)) > 1
    assert all(len(set(text)) == 1 for text in texts)


@pytest.mark.parametrize(
    ("bitmask", "status"),
    [(VOWELS, 500), (np.ones(3, np.uint8), 500), ([255] * 33, 500), (np.zeros(33, np.uint8), 400)],
)
def test_a_bitmask_that_is_malformed_or_empty_is_an_error_that_names_its_plugin(
    serve, bitmask, status
):
    client = serve(extra={"faulty": masking(lambda _: bitmask)})
    assert "The plugin 'faulty' " in client.error(status, prompt="Go")["message"]


class Instant(ScriptedRunner):
    """It keeps no tokens, so all that grows with the context is the engine's."""

    def __init__(self):
        super().__init__(context_length=2**17, tokens=2**18, batch_tokens=2**17)

    def forward(self, feeds):
        positions = (feed.position + at for feed in feeds for at in range(feed.logits))
        return [Logits(babble([position])) for position in positions]


def work_for_a_step(length, *, waiting, **fields):
    """The medians of the lines of Python that run, and of the bytes that numpy and Python take."""
    runner = Instant()
    if waiting:
        runner.capacity = replace(runner.capacity, tokens=length + 90, context_length=length + 90)
    scheduler, prompt = scheduler_for(runner), np.random.default_rng(0).integers(99, size=length)
    drafter = None if waiting else PromptLookup()  # With drafts, the wait would end too soon.
    start(runner, scheduler, prompt.tolist(), drafter=drafter, max_tokens=80, **fields)
    scheduler.step()
    if waiting:
        start(runner, scheduler, [*prompt[:-95].tolist(), *b"~" * 95])
    lines, sizes = [], []

    def count(*_):
        lines[-1] += 1
        return count

    tracemalloc.start()
    try:
        for _ in range(21):
            lines.append(0)
            tracemalloc.reset_peak()
            before, previous = tracemalloc.get_traced_memory()[0], sys.gettrace()
            sys.settrace(count)
            scheduler.step()
            sys.settrace(previous)
            sizes.append(tracemalloc.get_traced_memory()[1] - before)
    finally:
        tracemalloc.stop()
    assert scheduler.gauges()["waiting"] == waiting
    return np.median(lines), np.median(sizes)


@pytest.mark.parametrize(
    "fields",
    [{}, {"n": 2}, {"repetition_penalty": 1.2, "frequency_penalty": 1}, {"waiting": True}],
    ids=str,
)
def test_a_step_takes_the_same_work_after_100000_tokens_as_after_100(fields):
    fields = {"waiting": False} | fields
    (few_lines, few_bytes), (lines, size) = (work_for_a_step(n, **fields) for n in (100, 100_000))
    assert lines < 1.1 * few_lines
    # Comparing the context would take a byte for each token, and copying it four or more.
    assert size < few_bytes + 10_000

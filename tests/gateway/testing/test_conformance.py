"""The suite passes a sound backend, and fails each kind of broken one in the right check."""

from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import openai
import pytest

from gateway import Delta, Generator, Logits, ModelSettings, RequestError
from gateway.cli import main
from gateway.engine.engine import Engine
from gateway.testing import ScriptedRunner, babble, check, saying, serve
from gateway.testing.scripted import PIECES, TOKENIZER, ScriptedBackend

SMALL = {"context_length": 200, "tokens": 300}


def report_on(loaded, **arguments):
    plugins = {"scripted": ScriptedBackend(it=loaded)}
    return check("it", backend="scripted", plugins=plugins, **arguments)


def having(report, outcome):
    return [result.name for result in report.results if result.outcome == outcome]


class SwapsRows(ScriptedRunner):
    def forward(self, feeds):
        return super().forward(sorted(feeds, key=lambda feed: feed.sequence))


class ForksByReference(ScriptedRunner):
    def fork(self, source, target):
        self._cells[target] = self._cells[source]

    def release(self, sequence):
        self._cells[sequence] = []


class ForgetsInAFork(ScriptedRunner):
    def fork(self, source, target):
        super().fork(source, target)
        self._cells[target][0] = [0]


class CopiesInAFork(ScriptedRunner):
    def fork(self, source, target):
        self._cells[target] = [list(cell) for cell in self._cells[source]]


class TrimsItsForksToo(ScriptedRunner):
    def trim(self, sequence, length):
        for cell in self._cells[sequence][length:]:
            cell[0] = 0
        super().trim(sequence, length)


class DropsWhatLeavesAWindow(ScriptedRunner):
    def trim(self, sequence, length):
        if len(self._cells[sequence]) > 100:
            self._cells[sequence][0] = [0]
        super().trim(sequence, length)


class LeaksOnRelease(ScriptedRunner):
    def release(self, sequence):
        if self._cells[sequence] and len(self._cells) == self.capacity.sequences:
            self._cells.append([[0]])  # One cell, which no sequence owns.
        super().release(sequence)


class ScalesEmbeddings(ScriptedRunner):
    def embed(self, tokens):
        return 2 * super().embed(tokens)


class RestartsOnAChunk(ScriptedRunner):
    def forward(self, feeds):
        for feed in feeds:
            if feed.position and len(feed.tokens) > 1:
                self._cells[feed.sequence][0] = [0]
        return super().forward(feeds)


class ReusesItsBuffer(ScriptedRunner):
    buffer = np.zeros((8, len(PIECES)), np.float32)

    def forward(self, feeds):
        rows = super().forward(feeds)
        for row, shared in zip(rows, self.buffer, strict=False):
            shared[:] = row.values
        return [Logits(shared) for shared in self.buffer[: len(rows)]]


class DrawsCarelessly(ScriptedRunner):
    class Row(Logits):
        def draw(self, sampling, key):
            return super().draw(sampling.model_copy(update={"top_k": 0}), key)

    def forward(self, feeds):
        return [self.Row(row.values / 4) for row in super().forward(feeds)]


class SamplesWithout(ScriptedRunner):
    def __init__(self, field):
        super().__init__(**SMALL)
        self.field = field

    def sample_batch(self, draws):
        return super().sample_batch([replace(draw, **{self.field: None}) for draw in draws])


class Boasting(ScriptedRunner):
    def __init__(self, **real):
        super().__init__(**SMALL)
        self.real = replace(self.capacity, **real)

    def forward(self, feeds):
        claimed, self.capacity = self.capacity, self.real
        try:
            return super().forward(feeds)
        finally:
            self.capacity = claimed


@pytest.mark.parametrize(
    "capacity",
    [{}, {"batch_tokens": 1, "batch_logits": 1}, {"tokens": 200, "sequences": 3}],
    ids=str,
)
def test_a_sound_runner_passes_every_check(capacity):
    runner = ScriptedRunner(**SMALL | capacity)
    report = report_on(runner)
    assert report
    assert having(report, "skip") == []
    assert runner.closed


def test_what_is_not_claimed_is_skipped():
    report = report_on(ScriptedRunner(**SMALL, can_trim=False, embedding_width=None, sequences=1))
    assert report
    assert {"trim, then feed", "embeddings equal their tokens"} < set(having(report, "skip"))


@pytest.mark.parametrize(
    ("runner", "name"),
    [
        (SwapsRows(**SMALL), "batched equals alone"),
        (ForksByReference(**SMALL), "a fork equals a recomputation"),
        (ForgetsInAFork(**SMALL), "a fork equals a recomputation"),
        (ForgetsInAFork(**SMALL), "cached equals cold"),
        (CopiesInAFork(**SMALL), "it reads its whole context, and forks share it"),
        (TrimsItsForksToo(**SMALL), "trim, then feed"),
        (DropsWhatLeavesAWindow(**SMALL), "it reads its whole context, and forks share it"),
        (LeaksOnRelease(**SMALL), "cancelling frees everything"),
        (ScalesEmbeddings(**SMALL), "embeddings equal their tokens"),
        (RestartsOnAChunk(**SMALL), "tokens in steps equal one pass"),
        (ReusesItsBuffer(**SMALL), "logits are whole, last, and follow the context"),
        (DrawsCarelessly(**SMALL), "a row's methods agree with its values"),
        *[
            (SamplesWithout(field), "a batch is sampled as each row asks")
            for field in ("penalties", "bitmask", "logprobs")
        ],
        (Boasting(context_length=199), "it reads its whole context, and forks share it"),
        (Boasting(batch_tokens=31), "it takes its largest batch, and all its sequences"),
        (Boasting(batch_logits=7), "it takes its largest batch, and all its sequences"),
        (Boasting(tokens=299), "cancelling frees everything"),
        (
            ScriptedRunner(lambda tokens: babble(tokens[-1:]), **SMALL),
            "logits are whole, last, and follow the context",
        ),
        (
            ScriptedRunner(tokenizer=replace(TOKENIZER, pieces=PIECES[::-1]), **SMALL),
            "the tokens spell the text",
        ),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, ScriptedRunner) else "",
)
def test_a_broken_runner_fails(runner, name):
    report = report_on(runner)
    assert not report
    assert name in having(report, "fail")
    assert repr(report).startswith("FAIL")


class Scheduling(Generator):
    """A backend that schedules for itself, and may spoil its requests or its events."""

    def __init__(self, before=lambda generation: generation, after=lambda event: event):
        self.engine = Engine(ScriptedRunner(), ModelSettings(source="it"))
        self.before, self.after = before, after

    @asynccontextmanager
    async def generate(self, generation, decoding):
        async with self.engine.generate(self.before(generation), decoding) as events:
            yield (self.after(event) async for event in events)

    def close(self):
        self.engine.close()


def ignoring(**fields):
    return lambda asked: replace(asked, sampling=asked.sampling.model_copy(update=fields))


def test_a_generator_may_refuse_what_it_may_not_ignore():
    def refuse_stops(generation):
        if generation.sampling.stop:
            raise RequestError("stop is not supported.", param="stop")
        return generation

    def never_finish(event):
        return replace(event, finish_reason=None) if isinstance(event, Delta) else event

    stops = ["max_tokens and stop strings end a reply"]
    assert len(having(report_on(Scheduling()), "pass")) == 5
    assert having(report_on(Scheduling(refuse_stops)), "skip") == stops
    assert having(report_on(Scheduling(ignoring(stop=[]))), "fail") == stops
    assert len(having(report_on(Scheduling(ignoring(n=1))), "fail")) == 1
    assert len(having(report_on(Scheduling(after=never_finish)), "fail")) == 5


def test_the_command_prints_a_table_and_exits_by_it(toy, tmp_path, capsys):
    config = tmp_path / "small.yaml"
    config.write_text("models: {m: {source: x, options: {cache_tokens: 200, dtype: bfloat16}}}")
    arguments = ["check", str(toy()), "--backend", "torch", "--config", str(config)]
    assert main(arguments) == 0
    table = capsys.readouterr().out
    assert "\npass  batched equals alone" in table
    assert table.endswith("18 passed, 0 failed, 0 skipped\n")
    assert main([*arguments, "--tolerance", "1000"]) == 1
    assert "earlier tokens change less than the tolerance" in capsys.readouterr().out


def test_a_plugins_test_needs_no_model():
    with (
        serve(ScriptedRunner(saying("Hello.")), config={"plugins": {"echo": False}}) as url,
        openai.OpenAI(base_url=url, api_key="none") as client,
    ):
        assert client.completions.create(model="any", prompt="Go: ").choices[0].text == "Hello."
        with pytest.raises(openai.BadRequestError, match="echo"):
            client.completions.create(model="any", prompt="Go: ", echo=True)

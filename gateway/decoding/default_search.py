"""The default search: independent samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from gateway.decoding.branch import Branch, CoreBranch
from gateway.decoding.choice import Choice
from gateway.decoding.draws import Draw, Sample, scored
from gateway.decoding.logits import Logits
from gateway.decoding.search import DrawRequest, Steps
from gateway.events import Delta
from gateway.generation import Generation

UNUSED = Sample(0)
"""For a choice that has been waiting for a review, and has its token already."""


class Choices:
    """The samples of one prompt. With `best_of`, nothing is emitted until all have ended."""

    def __init__(self, generation: Generation, root: CoreBranch) -> None:
        self._sampling = sampling = generation.sampling
        self.all = [Choice(root, index) for index in range(sampling.best_of or sampling.n)]
        self._live = len(self.all)
        self._ranked = self._live > sampling.n
        self._logprobs = (generation.logprobs or 0) if self._ranked else generation.logprobs

    def plan_draw(self, branch: CoreBranch, row: Logits) -> Draw | None:
        return None if branch.awaited else branch.plan_draw(row, branch.draw_key, self._logprobs)

    def draw_alone(self, branch: CoreBranch, row: Logits) -> Sample:
        """Processors get the row's floats here. If they leave no token, the error says who."""
        if branch.awaited:
            return UNUSED
        processed, sampling = branch.for_draw(row)
        return scored(processed.draw(sampling, branch.draw_key), row, self._logprobs)

    def append(self, choice: Choice, sample: Sample, emit: Callable[[Delta], None]) -> None:
        deltas = choice.append_sample(sample)
        if self._ranked:
            self._live -= bool(choice.branch.finish_reason)
            if not self._live:
                self._emit_the_best(emit)
            return
        for delta in deltas:
            emit(delta)
        choice.branch.forget_deltas()

    def _emit_the_best(self, emit: Callable[[Delta], None]) -> None:
        ranked = sorted(self.all, key=lambda it: -it.cumulative_logprob / it.branch.output_length)
        for index, choice in enumerate(ranked[: self._sampling.n]):
            for delta in choice.branch.deltas:
                emit(replace(delta, index=index))


class SamplingSearch:
    """Steps as many choices together as `max_width` and `room` allow. The rest take turns.

    `room` is how many tokens the KV cache can hold beside the prompt.
    """

    def __init__(self, generation: Generation, *, max_width: int, room: int) -> None:
        self._generation = generation
        self._room = room
        self.width = min(generation.sampling.best_of or generation.sampling.n, max_width)

    def __str__(self) -> str:
        return "The engine"

    def run(self, root: Branch, logits: Logits, emit: Callable[[Delta], None]) -> Steps:
        assert isinstance(root, CoreBranch)
        choices = Choices(self._generation, root)
        live = choices.all
        yield from _extend(choices, live, [logits] * len(live), emit)
        while live := [choice for choice in live if not choice.branch.finish_reason]:
            self.width = min(self.width, len(live))
            stepped = self._those_that_fit(live)
            rows = yield [choice.branch for choice in stepped]
            yield from _extend(choices, stepped, rows, emit)

    def _those_that_fit(self, live: list[Choice]) -> list[Choice]:
        """With room for one more token each, since the engine ends branches that have none."""
        room = self._room
        for count, choice in enumerate(live[: self.width]):
            if (room := room - choice.branch.output_length - 1) < 0:
                return live[: max(count, 1)]
        return live[: self.width]


def _extend(
    choices: Choices, stepped: list[Choice], rows: Sequence[Logits], emit: Callable[[Delta], None]
) -> Iterator[DrawRequest]:
    draws = [choices.plan_draw(it.branch, row) for it, row in zip(stepped, rows, strict=True)]
    yield (request := DrawRequest([draw for draw in draws if draw]))
    samples = iter(request.samples)
    for choice, row, draw in zip(stepped, rows, draws, strict=True):
        sample = next(samples) if draw else None
        choices.append(choice, sample or choices.draw_alone(choice.branch, row), emit)

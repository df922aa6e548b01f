"""The default search: independent samples."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from gateway.decoding.branch import Branch, CoreBranch
from gateway.decoding.draws import scored
from gateway.decoding.logits import Logits
from gateway.decoding.search import DrawRequest, Steps
from gateway.events import Delta
from gateway.generation import Generation


@dataclass(slots=True)
class _Choice:
    index: int
    branch: CoreBranch
    cumulative_logprob: float = 0.0


class SamplingSearch:
    """Steps as many choices together as `max_width` and `room` allow. The rest take turns.

    `room` is how many tokens the KV cache can hold beside the prompt.
    """

    def __init__(self, generation: Generation, *, max_width: int, room: int) -> None:
        self._sampling = sampling = generation.sampling
        self._count = sampling.best_of or sampling.n
        self._ranked = self._count > sampling.n
        self._logprobs = (generation.logprobs or 0) if self._ranked else generation.logprobs
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64
        self._room = room
        self.width = min(self._count, max_width)

    def __str__(self) -> str:
        return "The engine"

    def run(self, root: Branch, logits: Logits, emit: Callable[[Delta], None]) -> Steps:
        assert isinstance(root, CoreBranch)
        choices = live = [_Choice(index, root.fork()) for index in range(self._count)]
        for choice in choices:
            choice.branch.choice_key = self._seed, choice.index
        yield from self._extend(choices, [logits] * self._count, emit)
        while live := [choice for choice in live if not choice.branch.finish_reason]:
            self.width = min(self.width, len(live))
            stepped = self._those_that_fit(live)
            rows = yield [choice.branch for choice in stepped]
            yield from self._extend(stepped, rows, emit)
        if self._ranked:
            choices.sort(key=lambda each: -each.cumulative_logprob / each.branch.output_length)
            for index, choice in enumerate(choices[: self._sampling.n]):
                for delta in choice.branch.deltas:
                    emit(replace(delta, index=index))

    def _those_that_fit(self, live: list[_Choice]) -> list[_Choice]:
        """With room for one more token each, since the engine ends branches that have none."""
        room = self._room
        for count, choice in enumerate(live[: self.width]):
            if (room := room - choice.branch.output_length - 1) < 0:
                return live[:count]
        return live[: self.width]

    def _extend(
        self, choices: Sequence[_Choice], rows: Sequence[Logits], emit: Callable[[Delta], None]
    ) -> Iterator[DrawRequest]:
        draws = [
            choice.branch.plan_draw(row, choice.branch.draw_key, self._logprobs)
            for choice, row in zip(choices, rows, strict=True)
        ]
        yield (request := DrawRequest([draw for draw in draws if draw]))
        samples = iter(request.samples)
        for choice, row, draw in zip(choices, rows, draws, strict=True):
            if not draw or not (sample := next(samples)):
                # Processors get the row's floats here. If they leave no token, the error says who.
                token = choice.branch.process(row).draw(self._sampling, choice.branch.draw_key)
                sample = scored(token, row, self._logprobs)
            delta = choice.branch.append_sample(sample)
            if self._ranked:
                choice.cumulative_logprob += sample.logprob or 0
            elif delta:
                emit(replace(delta, index=choice.index) if choice.index else delta)
                choice.branch.forget_deltas()

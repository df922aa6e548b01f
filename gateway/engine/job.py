"""One generation inside the engine: read the prompt, run the search, report the usage."""

from collections.abc import Generator, Sequence
from contextlib import suppress

import numpy as np

from gateway.decoding.branch import Branch, describe
from gateway.decoding.logits import Logits
from gateway.decoding.search import Search, Step
from gateway.engine.lanes import Lane
from gateway.engine.reading import Reading
from gateway.errors import GatewayError
from gateway.events import Delta, Event, Prompt, Usage
from gateway.generation import Generation
from gateway.text.tokenizer import Tokenizer


class Job:
    def __init__(
        self,
        generation: Generation,
        prompt: Reading,
        root: Branch,
        search: Search | None,
        tokenizer: Tokenizer,
    ) -> None:
        """Without a `search`, the prompt is read and every choice is empty."""
        self.generation = generation
        self.width = search.width if search else 1
        self.outbox: list[Event | GatewayError] = []
        """Waits here for delivery. A `Usage` or an error is the last entry."""
        self.tokens_fed = 0
        self._prompt = prompt
        self._root = root
        self._search = search
        self._tokenizer = tokenizer
        self._completion_tokens = 0

    def steps(self) -> Generator[Sequence[Lane], None, None]:
        """Yields the lanes of each step, and expects them to be done when it is resumed."""
        logits = yield from self._read_prompt()
        length = len(self._prompt.keys)
        cached = max(length - self.tokens_fed, 0)
        if self._search:
            yield from self._run(self._search, logits)
        else:
            for index in range(self.generation.sampling.n):
                self._emit(Delta(index, finish_reason="length"))
        self.outbox.append(Usage(length, self._completion_tokens, cached))

    def _read_prompt(self) -> Generator[Sequence[Lane], None, Logits]:
        ids, top = self._prompt.keys, self.generation.logprobs
        scored = self.generation.report_prompt and top is not None
        unscored = ids[:1] if scored else ids if self.generation.report_prompt else ids[:0]
        tokens = [describe(token, None, None, self._tokenizer) for token in unscored.tolist()]
        last: list[Logits] = []

        def receive(logits: Logits) -> None:
            # Each row is scored and dropped at once: a long prompt's would fill the memory.
            if scored and len(tokens) < len(ids):
                tokens.append(describe(int(ids[len(tokens)]), logits, top, self._tokenizer))
            else:
                last.append(logits)

        yield [Lane(self._root, self._prompt, ids, 0 if scored else len(ids) - 1, receive)]
        if self.generation.report_prompt:
            self.outbox.append(Prompt(tuple(tokens)))
        return last[0]

    def _run(self, search: Search, logits: Logits) -> Generator[Sequence[Lane], None, None]:
        running = search.run(self._root, logits, self._emit)
        with suppress(StopIteration):
            steps = next(running)
            while True:
                try:
                    lanes, answers = self._lanes_for(steps, search.width)
                except Exception as error:
                    # Raised inside the search, the error is put down to the plugin behind it.
                    steps = running.throw(error)
                else:
                    yield lanes
                    steps = running.send(answers)

    def _lanes_for(
        self, steps: Sequence[Step], width: int
    ) -> tuple[list[Lane], list[list[Logits]]]:
        """Checks all that could otherwise fail a batch, and with it other people's requests."""
        self.width = min(self.width, width)
        if not 0 < len(steps) <= self.width:
            raise ValueError(f"A search of width {self.width} yielded {len(steps)} steps.")
        answers: list[list[Logits]] = [[] for _ in steps]
        lanes = []
        for step, rows in zip(steps, answers, strict=True):
            branch, ahead = step.branch, np.array(step.ahead, np.int64)
            if branch.finish_reason:
                raise ValueError("A finished branch cannot be stepped.")
            if len(ahead) > branch.tokens_left:
                raise ValueError("A step looks further ahead than its branch may grow.")
            if self._tokenizer.unknown_id(step.ahead):
                raise ValueError("A step looks ahead to a token outside the vocabulary.")
            tokens = np.concatenate((self._prompt.keys, branch.output, ahead), dtype=np.int64)
            first_row = len(tokens) - len(ahead) - 1
            lanes.append(Lane(branch, self._prompt, tokens, first_row, rows.append))
        return lanes, answers

    def _emit(self, delta: Delta) -> None:
        self._completion_tokens += len(delta.tokens)
        self.outbox.append(delta)

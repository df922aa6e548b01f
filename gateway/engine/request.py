"""One generation inside the engine: read the prompt, run the search, report the usage."""

from collections.abc import Generator, Sequence
from contextlib import suppress

from gateway.decoding.branch import Branch, describe
from gateway.decoding.default_search import SamplingSearch
from gateway.decoding.logits import Logits
from gateway.decoding.search import Search
from gateway.engine.lookahead import Lookahead
from gateway.engine.prompt import Scores
from gateway.engine.sequence import Lane
from gateway.errors import GatewayError
from gateway.events import Delta, Event, Prompt, Usage
from gateway.generation import Generation
from gateway.plugins.attribution import attribute_errors
from gateway.text.tokenizer import Tokenizer


class Job:
    def __init__(
        self,
        generation: Generation,
        lookahead: Lookahead,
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
        self.is_replying = False
        """True once its prompt has been read."""
        self.lookahead = lookahead
        self.root = root
        self._search = search
        self._tokenizer = tokenizer
        self._completion_tokens = 0
        self._ended: dict[int, bool] = {}  # For each choice that has begun.

    def steps(self) -> Generator[Sequence[Lane], None, None]:
        """Yields the lanes of each step, and expects them to be done when it is resumed."""
        [lane] = self.lookahead.lanes_for([self.root])
        yield from self._read_prompt(lane)
        self.is_replying = True
        cached = max(len(lane.tokens) - self.tokens_fed, 0)
        if self._search:
            yield from self._run(self._search, lane.rows[0])
        else:
            for index in range(self.generation.sampling.n):
                self._emit(Delta(index, finish_reason="length"))
        self.outbox.append(Usage(len(lane.prompt.keys), self._completion_tokens, cached))

    def _read_prompt(self, lane: Lane) -> Generator[Sequence[Lane], None, None]:
        ids, top = lane.prompt.keys, self.generation.logprobs
        scored = self.generation.report_prompt and top is not None
        unscored = ids[:1] if scored else ids if self.generation.report_prompt else ids[:0]
        tokens = [describe(token, None, None, self._tokenizer) for token in unscored.tolist()]
        keep = lane.receive

        def receive(logits: Logits) -> None:
            # Each row is scored and dropped at once: a long prompt's would fill the memory.
            if len(tokens) < len(ids):
                tokens.append(describe(int(ids[len(tokens)]), logits, top, self._tokenizer))
            else:
                keep(logits)

        if scored:
            lane.next_row, lane.receive, lane.scores = 0, receive, Scores(ids, top or 0, tokens)
        yield [lane]
        if self.generation.report_prompt:
            self.outbox.append(Prompt(tuple(tokens)))

    def _run(self, search: Search, logits: Logits) -> Generator[Sequence[Lane], None, None]:
        running = search.run(self.root, logits, self._emit)
        with suppress(StopIteration):
            branches = next(running)
            while True:
                with attribute_errors(str(search)):
                    self._check(branches, search.width)
                    lanes = self.lookahead.lanes_for(branches)
                # Samples take turns in a full cache. Other searches end as at the context's end.
                takes_turns = isinstance(search, SamplingSearch)
                if not takes_turns and not self.lookahead.have_room_to_grow(branches):
                    for branch in branches:
                        branch._end_with_next_token()
                if not all(lane.done for lane in lanes):
                    yield lanes
                branches = running.send([lane.rows[0] for lane in lanes])
        with attribute_errors(str(search)):
            if not self._ended or not all(self._ended.values()):
                raise ValueError("A search must emit a choice, and end each with a finish reason.")

    def _check(self, branches: Sequence[Branch], width: int) -> None:
        """All that could otherwise fail a batch, and with it other people's requests."""
        self.width = min(self.width, width)
        if not 0 < len(branches) <= self.width:
            raise ValueError(f"A search of width {self.width} yielded {len(branches)} branches.")
        if any(branch.finish_reason for branch in branches):
            raise ValueError("A finished branch cannot be stepped.")

    def _emit(self, delta: Delta) -> None:
        if self._ended.get(delta.index) or not 0 <= delta.index < self.generation.sampling.n:
            raise ValueError(f"Choice {delta.index} has ended, or was not asked for.")
        self._ended[delta.index] = delta.finish_reason is not None
        self._completion_tokens += len(delta.tokens)
        self.outbox.append(delta)

"""A request inside the engine: its prefill, its search, and the sequences that they need."""

import time
from collections import abc
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace

from gateway.backend import Capacity
from gateway.decoding.branch import Branch, CoreBranch, describe
from gateway.decoding.companions import AuxiliaryModel
from gateway.decoding.draws import Sample, scored
from gateway.decoding.logits import Logits
from gateway.decoding.search import DrawRequest, Search
from gateway.decoding.token_list import common_prefix
from gateway.engine.companions import EncodedCompanion, accompany, join_rows, share_of_cache
from gateway.engine.prompt import EncodedPrompt, PromptLogprobs
from gateway.engine.sequence import Sequence
from gateway.engine.speculation import Speculation
from gateway.errors import GatewayError
from gateway.events import Delta, Event, Progress, Prompt, Usage
from gateway.generation import Generation
from gateway.plugins.attribution import attribute_errors, to_gateway_error
from gateway.text.tokenizer import Tokenizer


class Request:
    """Whoever runs it feeds its `sequences` until they are done, and then calls `resume`."""

    def __init__(
        self,
        generation: Generation,
        prompt: EncodedPrompt,
        root: CoreBranch,
        search: Search | None,
        tokenizer: Tokenizer,
        capacity: Capacity,
        *,
        jump_forward: bool = True,
        speculation: Speculation | None = None,
        companions: abc.Sequence[EncodedCompanion] = (),
    ) -> None:
        """Without a `search`, the prompt is prefilled and every choice is empty."""
        self.generation = generation
        self.key = ""
        """The name of the API key whose share of the sequences it uses."""
        self.prompt = prompt
        self.root = root
        self._companions = list(companions)
        # Each branch takes `copies` of the runner's sequences: its own, and its companions'.
        self.copies, self._room = share_of_cache(capacity, prompt, companions)
        self.width = (search.width if search else 1) * self.copies
        """How many of the runner's sequences it reserves."""
        self.sequences: list[Sequence] = []
        """Those of the current step: one for each branch, and then their companions."""
        self.auxiliary_sequences: list[tuple[AuxiliaryModel, Sequence]] = []
        """The step's companions on other models."""
        self.unplaced: list[list[Sequence]] = []
        """By prompt, the sequences that have yet to find their start in the KV cache."""
        self.prompt_logprobs: PromptLogprobs | None = None
        self.tokens_fed = 0
        self.arrived_at = self.started_at = time.monotonic()
        self.cache_tier = "kv_cache"
        self.diverged_at: int | None = None
        self.served_at = 0
        """The scheduler's clock when it was last in a batch."""
        self.speculation = speculation
        self.is_decoding = False
        self.is_paused = False
        """While its reader is behind. It keeps its slots until another request needs them."""
        self.is_finished = False
        self.outbox: list[Event | Progress | GatewayError] = []
        """Waits here for delivery. A `Usage` or an error is the last entry."""
        self._tokenizer = tokenizer
        self._batch_logits = capacity.batch_logits
        self._jump_forward = jump_forward
        self._first_sequence_id = 0
        self._completion_tokens = 0
        self._ended: dict[int, bool] = {}  # For each choice that has begun.
        self._steps = self._run(search)

    @property
    def pending(self) -> int:
        """How many tokens are still to be fed in this step."""
        total = 0
        for sequence in self.sequences:
            if sequence.next_row < sequence.length:
                cached = sequence.slot.length if sequence.slot else sequence.common_prefix
                total += sequence.length - cached
        return total

    @property
    def uncached(self) -> int:
        """The room in the KV cache that it needs to start, if it shares nothing with others."""
        return sum([group[0].common_prefix for group in self.unplaced]) + self.pending

    def receive(self, sequence: Sequence, rows: abc.Sequence[Logits]) -> None:
        """Takes a sequence's next rows."""
        sequence.next_row += len(rows)
        logprobs = self.prompt_logprobs
        if self.is_decoding or not logprobs or sequence.prompt is not self.prompt:
            sequence.rows += rows
            return
        # A prompt's rows are scored and dropped at once: a long one's would fill the memory.
        ids = logprobs.keys[len(logprobs.tokens) :][: len(rows)].tolist()
        try:
            for token, row in zip(ids, rows, strict=False):
                logprobs.tokens.append(describe(scored(token, row, logprobs.top), self._tokenizer))
        except Exception as cause:
            self.fail(to_gateway_error(cause, "The engine"))
        sequence.rows += rows[len(ids) :]

    def report_progress(self) -> None:
        """After a pass of its prefill."""
        total, slot = len(self.prompt.keys), self.sequences[0].slot
        done = min(slot.length, total) if slot else 0
        milliseconds = round(1000 * (time.monotonic() - self.started_at))
        self.outbox.append(Progress(total, max(done - self.tokens_fed, 0), done, milliseconds))

    def resume(self) -> DrawRequest | None:
        """Runs until it needs samples, has new `sequences` to be fed, or finishes."""
        try:
            return None if self.is_finished else next(self._steps, None)
        except Exception as cause:
            self.fail(to_gateway_error(cause, "The engine"))
            return None

    def fail(self, error: GatewayError) -> None:
        if not self.is_finished:
            self.outbox.append(error)
            self.is_finished = True

    def close(self) -> None:
        """Drops its rows of logits and its search at once, and not at the next collection."""
        self.sequences, self.auxiliary_sequences, self.unplaced = [], [], []
        if self.speculation:
            self.speculation.close()
        with suppress(GatewayError):  # A plugin's clean-up has failed, which is in the log.
            self._steps.close()

    def _run(self, search: Search | None) -> Generator[DrawRequest | None, None, None]:
        self._start_prefill()
        yield None
        prefill = self.sequences[0]
        cached = max(prefill.length - self.tokens_fed, 0)
        self.is_decoding = True
        if self.prompt_logprobs:
            self.outbox.append(Prompt(tuple(self.prompt_logprobs.tokens)))
        elif self.generation.report_prompt:
            tokens = (describe(Sample(id), self._tokenizer) for id in self.prompt.keys.tolist())
            self.outbox.append(Prompt(tuple(tokens)))
        if search:
            yield from self._decode(search, self._first_rows(1)[0])
        else:
            for index in range(self.generation.sampling.n):
                self._emit(Delta(index, finish_reason="length"))
        diverged_at = self.diverged_at  # A snapshot may have had more than the KV cache.
        usage = Usage(
            len(self.prompt.keys),
            self._completion_tokens,
            cached,
            cache_tier=self.cache_tier,
            queue_seconds=self.started_at - self.arrived_at,
            diverged_at_token=diverged_at if cached <= (diverged_at or 0) else None,
        )
        if drafts := self.speculation:
            drafts.finish()
            usage = replace(
                usage, draft_tokens=drafts.drafted, accepted_draft_tokens=drafts.accepted
            )
        self.outbox.append(usage)
        self.is_finished = True

    def _start_prefill(self) -> None:
        self._start_step([self.root], [[]], self._room)
        keys, top = self.prompt.keys, self.generation.logprobs
        if self.generation.report_prompt and top is not None:
            first = describe(Sample(int(keys[0])), self._tokenizer)
            self.prompt_logprobs = PromptLogprobs(keys, top, [first])
            self.sequences[0].next_row = 0

    def _decode(self, search: Search, logits: Logits) -> Generator[DrawRequest | None, None, None]:
        steps = search.run(self.root, logits, self._emit)
        with attribute_errors(str(search)), closing(steps):
            with suppress(StopIteration):
                wanted = next(steps)
                while True:
                    if isinstance(wanted, DrawRequest):
                        yield wanted
                        wanted = steps.send([])
                        continue
                    branches, room = self._checked(wanted, search.width)
                    if room < len(branches):
                        _end_unless_shared(branches, len(branches) - room)
                    known = list(map(self._rows_fed_ahead, branches))
                    if all(known):
                        wanted = steps.send([rows[0] for rows in known])
                        continue
                    self._start_step(branches, known, room)
                    yield None
                    wanted = steps.send(self._first_rows(len(branches)))
            if not self._ended or not all(self._ended.values()):
                raise ValueError("A search must emit a choice, and end each with a finish reason.")

    def _first_rows(self, count: int) -> list[Logits]:
        stepped = self.sequences[:count]
        for sequence in stepped if self._companions else ():
            join_rows(sequence, self._companions)
        return [sequence.rows[0] for sequence in stepped]

    def _checked(self, branches: abc.Sequence[Branch], width: int) -> tuple[list[CoreBranch], int]:
        """Refuses all that could fail a batch. Also returns the KV cache's room beside them."""
        self.width = min(self.width, width * self.copies)
        if not 0 < len(branches) <= (width := self.width // self.copies):
            raise ValueError(f"A search of width {width} yielded {len(branches)} branches.")
        checked, room = [], self._room
        for branch in branches:
            if not (isinstance(branch, CoreBranch) and branch.root_id == self.root.root_id):
                raise ValueError("A search may yield only its root, and forks of that.")
            if branch.finish_reason:
                raise ValueError("A finished branch cannot be stepped.")
            checked.append(branch)
            room -= branch.output_length
        return checked, room

    def _parent_of(self, branch: CoreBranch) -> Sequence | None:
        """None if the branch sat out the current step."""
        if branch.sequence_id is None or branch.sequence_id < self._first_sequence_id:
            return None
        return self.sequences[branch.sequence_id - self._first_sequence_id]

    def _closest_to(self, branch: CoreBranch) -> Sequence | None:
        """For a search that goes back to an earlier branch, the sequence to roll back."""
        shared = branch.cache_keys.common_prefix
        own = (each for each in self.sequences if each.prompt is self.prompt)
        return max(own, key=lambda each: shared(each.tokens), default=None)

    def _rows_fed_ahead(self, branch: CoreBranch) -> list[Logits]:
        parent = self._parent_of(branch)
        return parent.rows_after(branch.cache_keys) if parent else []

    def _start_step(self, branches: list[CoreBranch], known: list[list[Logits]], room: int) -> None:
        most_ahead = min(self._batch_logits // self.copies - len(branches), room) // len(branches)
        sequences, prompt = [], self.prompt
        beside: list[tuple[AuxiliaryModel | None, Sequence]] = []
        for branch, rows in zip(branches, known, strict=True):
            parent, tokens = self._parent_of(branch), branch.cache_keys
            if parent and rows:  # It has nothing to feed, and keeps its slot until it catches up.
                sequence = Sequence(
                    branch, prompt, parent.tokens, parent.length, parent.length, rows
                )
            else:
                length = len(tokens.array)
                sequence = Sequence(branch, prompt, tokens, length, length - 1, [])
                sequence.is_fresh = True
            if parent := parent or self._closest_to(branch):
                sequence.inherit(parent)
            sequences.append(sequence)
            if self._companions:
                beside += accompany(sequence, parent, self._companions)
            may_jump = sequence.is_fresh and self._jump_forward and most_ahead > 0
            if may_jump and (forced := branch.forced()[:most_ahead]):
                sequence.feed_ahead(forced)
        self._first_sequence_id += len(self.sequences)
        if beside:
            sequences += [each for model, each in beside if not model]
            self.auxiliary_sequences = [(model, each) for model, each in beside if model]
        self.sequences = sequences
        for id, branch in enumerate(branches, self._first_sequence_id):
            branch.sequence_id = id

    def _emit(self, delta: Delta) -> None:
        if self._ended.get(delta.index) or not 0 <= delta.index < self.generation.sampling.n:
            raise ValueError(f"Choice {delta.index} has ended, or was not asked for.")
        self._ended[delta.index] = delta.finish_reason is not None
        self._completion_tokens += len(delta.tokens)
        self.outbox.append(delta)


def _end_unless_shared(branches: list[CoreBranch], excess: int) -> None:
    """Branches that would outgrow the whole KV cache end as at the end of the context."""
    shared = min(common_prefix(branches[0].output, branch.output) for branch in branches)
    if excess > shared * (len(branches) - 1):
        for branch in branches:
            branch.end_with_next_token()

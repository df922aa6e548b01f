"""Says which sequences a request feeds in each step, by running its search."""

from collections import abc
from collections.abc import Awaitable, Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from gateway.backend import Capacity
from gateway.decoding.branch import Branch, CoreBranch
from gateway.decoding.companions import AuxiliaryModel
from gateway.decoding.logits import Logits
from gateway.decoding.search import DrawRequest, Search
from gateway.decoding.token_list import common_prefix
from gateway.engine.prompt.encoded import EncodedPrompt
from gateway.engine.request.companions import EncodedCompanion, accompany, join_rows, share_of_cache
from gateway.engine.request.drafts import RequestDrafts
from gateway.engine.request.sequence import Sequence
from gateway.engine.waiting import CallersLoop, Wait
from gateway.events import Delta, Usage
from gateway.plugins.attribution import attribute_errors
from gateway.utils.concurrency import run_all

Wanted: TypeAlias = list[Sequence] | DrawRequest | Wait


class Driver:
    """It feeds some sequences once. The rows stay in them."""

    width = 1
    """How many of the runner's sequences it reserves."""
    copies = 1
    """How many of them a branch takes: its own, and its companions'."""
    may_wait = False
    """Whether other passes may come between one of its own and its next step."""
    drafts: RequestDrafts | None = None
    auxiliary_sequences: abc.Sequence[tuple[AuxiliaryModel, Sequence]] = ()
    """The step's companions on other models."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self.sequences = sequences

    def start(self) -> list[Sequence]:
        return self.sequences

    def run(self, send: Callable[[Delta], None], usage: Usage) -> Generator[Wanted, None, Usage]:
        """The steps after the prefill. It returns the prefill's `usage`, with its own added."""
        yield from ()
        return usage

    def close(self) -> None:
        self.sequences, self.auxiliary_sequences = [], ()
        if self.drafts:
            self.drafts.close()


@dataclass(eq=False)
class SearchDriver(Driver):
    prompt: EncodedPrompt
    root: CoreBranch
    search: Search | None
    """Without one, the prompt is prefilled and every choice is empty."""
    choices: int
    capacity: Capacity
    loop: CallersLoop | None = None
    jump_forward: bool = True
    drafts: RequestDrafts | None = None
    companions: list[EncodedCompanion] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__init__([])
        self.copies, self._room = share_of_cache(self.capacity, self.prompt, self.companions)
        self.width = (self.search.width if self.search else 1) * self.copies
        self.may_wait = any(not each.masks_instead for each in self.root.reviewers)
        self._first_sequence_id = self._completion_tokens = 0
        self._ended: dict[int, bool] = {}  # For each choice that has begun.

    def start(self) -> list[Sequence]:
        return self._start_step([self.root], [[]], self._room)

    def run(self, send: Callable[[Delta], None], usage: Usage) -> Generator[Wanted, None, Usage]:
        def emit(delta: Delta) -> None:
            if self._ended.get(delta.index) or not 0 <= delta.index < self.choices:
                raise ValueError(f"Choice {delta.index} has ended, or was not asked for.")
            self._ended[delta.index] = delta.finish_reason is not None
            self._completion_tokens += len(delta.tokens)
            send(delta)

        if self.search:
            yield from self._decode(self.search, emit)
        else:
            for index in range(self.choices):
                emit(Delta(index, finish_reason="length"))
        usage = replace(usage, completion_tokens=self._completion_tokens)
        return self.drafts.finish(usage) if self.drafts else usage

    def _decode(
        self, search: Search, emit: Callable[[Delta], None]
    ) -> Generator[Wanted, None, None]:
        steps = search.run(self.root, self._first_rows(1)[0], emit)
        with attribute_errors(str(search)), closing(steps):
            with suppress(StopIteration):
                wanted = next(steps)
                while True:
                    if isinstance(wanted, DrawRequest):
                        yield wanted
                        wanted = steps.send([])
                        continue
                    if not isinstance(wanted, list) and isinstance(wanted, Awaitable):
                        result, error = yield from self._await(wanted)
                        wanted = steps.throw(error) if error else steps.send(result)
                        continue
                    branches, room = self._checked(wanted, search.width)
                    if reviews := [it.awaited() for it in branches if it.awaited]:
                        _, error = yield from self._await(run_all(reviews))
                        if error:
                            raise error
                    if room < len(branches):
                        _end_unless_shared(branches, len(branches) - room)
                    known = list(map(self._rows_fed_ahead, branches))
                    if all(known):
                        wanted = steps.send([rows[0] for rows in known])
                        continue
                    # Only now, since the last step's slots are held until this one begins.
                    self.width = min(self.width, max(search.width, len(branches)) * self.copies)
                    yield self._start_step(branches, known, room)
                    wanted = steps.send(self._first_rows(len(branches)))
            if not self._ended or not all(self._ended.values()):
                raise ValueError("A search must emit a choice, and end each with a finish reason.")

    def _await(self, work: Awaitable[Any]) -> Generator[Wait, None, tuple[Any, Exception | None]]:
        assert self.loop
        future = self.loop.start(work)
        try:
            yield Wait(future)
        finally:
            future.cancel()  # If the request has ended meanwhile.
        return future.result()

    def _first_rows(self, count: int) -> list[Logits]:
        stepped = self.sequences[:count]
        for sequence in stepped if self.companions else ():
            join_rows(sequence, self.companions)
        return [sequence.rows[0] for sequence in stepped]

    def _checked(self, branches: abc.Sequence[Branch], width: int) -> tuple[list[CoreBranch], int]:
        """Refuses all that could fail a batch. Also returns the KV cache's room beside them."""
        width = min(self.width // self.copies, width)
        if not 0 < len(branches) <= width:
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
        if parent and branch.awaited:  # Its choice has a token to finish with, and needs no row.
            return parent.rows
        return parent.rows_after(branch.cache_keys) if parent else []

    def _start_step(
        self, branches: list[CoreBranch], known: list[list[Logits]], room: int
    ) -> list[Sequence]:
        most_ahead = min(self.capacity.batch_logits // self.copies - len(branches), room) // len(
            branches
        )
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
            if self.companions:
                beside += accompany(branch, sequence, parent, self.companions)
            may_jump = sequence.is_fresh and self.jump_forward and most_ahead > 0
            if may_jump and (forced := branch.forced()[:most_ahead]):
                sequence.feed_ahead(forced)
        self._first_sequence_id += len(self.sequences)
        if beside:
            sequences += [each for model, each in beside if not model]
            self.auxiliary_sequences = [(model, each) for model, each in beside if model]
        self.sequences = sequences
        for id, branch in enumerate(branches, self._first_sequence_id):
            branch.sequence_id = id
        return sequences


def _end_unless_shared(branches: list[CoreBranch], excess: int) -> None:
    """Branches that would outgrow the whole KV cache end as at the end of the context."""
    shared = min(common_prefix(branches[0].output, branch.output) for branch in branches)
    if excess > shared * (len(branches) - 1):
        for branch in branches:
            branch.end_with_next_token()

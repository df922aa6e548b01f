"""Drives a runner within its capacity, and holds each row against a lone reading of its tokens."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

from gateway.backend import Feed, Runner
from gateway.decoding.logits import Logits
from gateway.testing.judging import TEXT, Judge, NotApplicableError, require

COMPARED_TOKENS = 10


class Saved(NamedTuple):
    tokens: list[int]
    state: memoryview


class Driver:
    def __init__(self, runner: Runner, judge: Judge, longest: int | None = None) -> None:
        """Where the context is over `longest` tokens, it uses only that much of the cache."""
        self.runner = runner
        self.judge = judge
        self.capacity = runner.capacity
        if longest and self.capacity.context_length > longest:
            self.capacity = replace(self.capacity, context_length=longest, tokens=longest)
        self.held: dict[int, list[int]] = {}
        self._text = runner.tokenizer.encode(TEXT, control=False)
        self._cursor = 0
        self._seen: list[tuple[tuple[int, ...], list[tuple[int, float]]]] = []

    def needs(self, *, sequences: int = 1, length: int) -> None:
        room = self.capacity
        if (
            room.sequences < sequences
            or min(room.context_length, room.tokens // sequences) < length
        ):
            raise NotApplicableError(f"it has no room for {sequences} sequences of {length} tokens")

    def words(self, count: int) -> list[int]:
        """The next tokens of a text, so that the model has something to be sure of."""
        start = self._cursor % len(self._text)
        self._cursor += count
        return list(islice(cycle(self._text), start, start + count))

    def feed(
        self,
        tokens: Mapping[int, Sequence[int]],
        *,
        logits: int = 1,
        as_rows: Collection[int] = (),
        verified: bool = True,
    ) -> list[Logits]:
        """Appends to each sequence, in as few batches as fit, with `logits` rows for each."""
        rows: list[Logits] = []
        pending = {sequence: list(new) for sequence, new in tokens.items()}
        while pending:
            feeds, histories = self._next_batch(pending, logits, as_rows)
            found = self.runner.forward(feeds)
            require(len(found) == len(histories), f"{len(found)} rows for {len(histories)} asked")
            if verified:
                tops = (row.top(COMPARED_TOKENS) for row in found)
                self._seen += zip(histories, tops, strict=True)
            rows += found
        return rows

    def fork(self, source: int, target: int) -> None:
        self.runner.fork(source, target)
        self.held[target] = list(self.held[source])

    def trim(self, sequence: int, length: int) -> None:
        """As the engine does, it starts again where a window has dropped that position."""
        if self.runner.can_trim_to(sequence, length):
            self.runner.trim(sequence, length)
            del self.held[sequence][length:]
        else:
            kept = self.held[sequence][:length]
            self.release(sequence)
            self.feed({sequence: kept}, logits=0)

    def save(self, sequence: int) -> Saved:
        return Saved(list(self.held[sequence]), _copied(self.runner.save(sequence)))

    def restore(self, sequence: int, saved: Saved) -> None:
        self.runner.restore(sequence, saved.state)
        self.held[sequence] = list(saved.tokens)

    def checkpoint(self, sequence: int) -> Saved:
        return Saved(list(self.held[sequence]), _copied(self.runner.checkpoint(sequence)))

    def roll_back(self, sequence: int, checkpoint: Saved) -> None:
        self.runner.roll_back(sequence, len(checkpoint.tokens), checkpoint.state)
        self.held[sequence] = list(checkpoint.tokens)

    def release(self, sequence: int) -> None:
        self.runner.release(sequence)
        self.held.pop(sequence, None)

    def clear(self) -> None:
        for sequence in range(self.capacity.sequences):
            self.release(sequence)

    def verify(self) -> None:
        """Empties the runner, and reads each history that gave a row again, from the start."""
        while self._seen:
            longest = max((history for history, _ in self._seen), key=len)
            along = [each for each in self._seen if each[0] == longest[: len(each[0])]]
            self._seen = [each for each in self._seen if each[0] != longest[: len(each[0])]]
            first = min(len(history) for history, _ in along)
            self.clear()
            alone = self.feed({0: longest}, logits=len(longest) - first + 1, verified=False)
            for history, top in along:
                expected = [alone[len(history) - first].logprob(token) for token, _ in top]
                self.judge.same(
                    [score for _, score in top], expected, f"after {len(history)} tokens"
                )
        self.clear()

    def _next_batch(
        self, pending: dict[int, list[int]], logits: int, as_rows: Collection[int]
    ) -> tuple[list[Feed], list[tuple[int, ...]]]:
        """Takes what fits from `pending`. Also returns the history behind each row."""
        room, row_room = self.capacity.batch_tokens, self.capacity.batch_logits
        feeds: list[Feed] = []
        histories: list[tuple[int, ...]] = []
        for sequence, rest in list(pending.items()):
            unscored = max(len(rest) - logits, 0)
            if not (tokens := rest[: min(room, unscored + row_room)]):
                continue
            held, rows = self.held.setdefault(sequence, []), max(len(tokens) - unscored, 0)
            if sequence in as_rows:
                blanks = [0] * len(tokens)
                feeds.append(Feed(sequence, len(held), blanks, rows, self.runner.embed(tokens)))
            else:
                feeds.append(Feed(sequence, len(held), tokens, rows))
            held += tokens
            histories += [tuple(held[: len(held) - back]) for back in reversed(range(rows))]
            room, row_room = room - len(tokens), row_room - rows
            del rest[: len(tokens)]
            if not rest:
                del pending[sequence]
        return feeds, histories


def _copied(state: memoryview) -> memoryview:
    """As it would come back from a file."""
    require(isinstance(state, memoryview), f"a state is a {type(state).__name__}")
    return memoryview(bytearray(state))

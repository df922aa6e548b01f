"""transformers' beam search, on branches."""

import heapq
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Literal, NamedTuple

from gateway import Branch, Delta, Logits, RequestError, Sampling, Tokenizer
from gateway_beam_search.results import Results


@dataclass(frozen=True)
class Beam:
    branch: Branch
    logprob: float = 0.0
    """The sum over its tokens, each after the bias, the penalties and the processors."""
    spelling: bytes = b""


class Candidate(NamedTuple):
    logprob: float
    parent: Beam
    token: int
    logits: Logits


@dataclass(frozen=True)
class Beams:
    width: int
    sampling: Sampling
    tokenizer: Tokenizer
    length_penalty: float
    early_stopping: bool | Literal["never"]

    @property
    def equivalent(self) -> dict[str, object]:
        settings = {"length_penalty": self.length_penalty, "early_stopping": self.early_stopping}
        return {"beam_search": settings}

    def run(
        self, root: Branch, logits: Logits, emit: Callable[[Delta], None]
    ) -> Generator[Sequence[Branch], list[Logits], None]:
        results = Results(self.width, self.sampling.n, emit, distinct=root.constrained)
        beams, rows = [Beam(root)], [logits]
        while (beams := self._extend(beams, rows, results)) and self._may_improve(beams, results):
            branches = [beam.branch for beam in beams]
            results.stream(branches)
            rows = yield branches
        results.finish()

    def _extend(self, beams: list[Beam], rows: list[Logits], results: Results) -> list[Beam]:
        """The best beams of one more token. Those among them that end go to `results`."""
        candidates = map(self._candidates, beams, rows, repeat(results))
        ranked = heapq.merge(*candidates, key=lambda each: -each.logprob)
        # A beam that ends gives its place to a runner-up, which may go on but may not end.
        spare = max(len(self.tokenizer.ending(self.sampling)), 1) * self.width
        places = self.width + (spare if beams[0].branch.tokens_left > 1 else 0)
        live: list[Beam] = []
        seen: set[object] = set()
        for candidate in ranked:
            beam = self._grow(candidate)
            if (identity := self._identity(beam)) in seen:
                continue
            seen.add(identity)
            if not beam.branch.finish_reason:
                live.append(beam)
            elif len(seen) <= self.width:
                results.add(self._score(beam, len(beam.branch.output)), beam.branch)
            if len(live) == self.width or len(seen) == places:
                break
        return live

    def _candidates(self, beam: Beam, logits: Logits, results: Results) -> Iterator[Candidate]:
        """Best first. The first few are nearly always enough, so the rest are found on demand."""
        scores = beam.branch.process(logits.normalized())
        found, wanted = 0, self.width
        while more := scores.largest(wanted)[found:]:
            for token, logprob in more:
                yield Candidate(beam.logprob + logprob, beam, token, logits)
            found, wanted = wanted, wanted + 1 if wanted < 2 * self.width else 2 * wanted
        if not found:
            try:
                scores.draw(self.sampling, ())
            except RequestError as error:
                results.dead_end = error

    def _grow(self, candidate: Candidate) -> Beam:
        branch = candidate.parent.branch.fork()
        branch.append(candidate.token, candidate.logits)
        spelling = candidate.parent.spelling + self.tokenizer.pieces[candidate.token]
        return Beam(branch, candidate.logprob, spelling)

    def _identity(self, beam: Beam) -> object:
        """Under a constraint, the ways to cut one text into tokens would crowd out other texts."""
        branch = beam.branch
        if not branch.constrained or branch.finish_reason:
            return branch
        return beam.spelling + b"".join(self.tokenizer.pieces[token] for token in branch.forced())

    def _may_improve(self, beams: list[Beam], results: Results) -> bool:
        if not results.full:
            return True
        if self.early_stopping is True:
            return False
        best = beams[0]
        length = len(best.branch.output)
        if self.early_stopping == "never" and self.length_penalty > 0:
            length += best.branch.tokens_left
        return self._score(best, length) > results.worst_score

    def _score(self, beam: Beam, length: int) -> float:
        return beam.logprob / float(length**self.length_penalty)

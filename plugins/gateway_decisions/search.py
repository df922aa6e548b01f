"""A search that writes nothing, and reads how likely each label is as the reply."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import numpy as np

from gateway import Branch, Delta, Logits, Token, Tokenizer
from gateway_decisions.questions import Labels, Scores

LOGPROBS = "label_logprobs"
LONGEST_LEAD = 16


@dataclass(frozen=True)
class LabelSearch:
    labels: Labels
    tokenizer: Tokenizer
    width = 1
    draws = True  # It writes no text, so no processor has any to miss.

    def run(
        self, root: Branch, logits: Logits, emit: Callable[[Delta], None]
    ) -> Generator[Sequence[Branch], list[Logits], None]:
        while len(root.output) < LONGEST_LEAD and (longer := self._past_markers(root, logits)):
            [logits] = yield [root := longer]
        # A tokenizer may give two spellings the same tokens, which must count once.
        spellings = [
            {tuple(self.tokenizer.encode(it, control=False)) for it in label}
            for label in self.labels
        ]
        spellings = [{it for it in own if len(it) == min(map(len, own))} for own in spellings]
        rows: dict[tuple[int, ...], tuple[Branch, Logits]] = {(): (root, logits)}
        for start in sorted({it[:n] for own in spellings for it in own for n in range(1, len(it))}):
            parent, row = rows[start[:-1]]
            (branch := parent.fork()).append(start[-1], row)
            [row] = yield [branch]
            rows[start] = branch, row
        scores = (
            [sum(rows[it[:at]][1].logprob(token) for at, token in enumerate(it)) for it in own]
            for own in spellings
        )
        logprobs = [float(np.logaddexp.reduce(each)) for each in scores]
        emit(Delta(finish_reason="stop", extra={LOGPROBS: logprobs}))

    def _past_markers(self, branch: Branch, logits: Logits) -> Branch | None:
        """With its likeliest token, if that only closes the thinking, or is a header or a space."""
        for token, _ in branch.process(logits).largest(1):
            (longer := branch.fork()).append(token, logits)
            is_silent = not any(delta.text.strip() for delta in longer.deltas)
            is_text = self.tokenizer.pieces[token].decode(errors="replace").strip() in self._spelt
            if is_silent and not (longer.finish_reason or is_text):
                return longer
        return None

    @property
    def _spelt(self) -> set[str]:
        return {each for label in self.labels for each in label}


def among_alternatives(labels: Labels, tokens: Sequence[Token]) -> Scores:
    """From a remote server, which reports only the likeliest."""
    first = next((it for it in tokens if it.bytes.strip()), None)
    found = [(it.bytes.decode(errors="replace"), it.logprob) for it in first.top] if first else []
    scores = ([it for text, it in found if text in label and it is not None] for label in labels)
    logprobs = [float(np.logaddexp.reduce([-math.inf, *each])) for each in scores]
    listed = [math.exp(it) for _, it in found if it is not None]
    # Each spelling of a missing label is less likely than all that are listed.
    most = min(1 - sum(listed), max(map(len, labels)) * min(listed, default=1))
    return Scores(logprobs, math.log(max(most, 1e-30)))

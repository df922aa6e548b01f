"""Drafts each token from the best bet: the prediction, earlier text, or a model."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from gateway import AuxiliaryModel, BatchDrafter, Draft, Logits
from gateway_speculation.lookup import PromptLookup
from gateway_speculation.prediction import LONGEST_MATCH, Predicted
from gateway_speculation.replies import EarlierReplies

logger = logging.getLogger("gateway")

MOST_FAILURES = 3
"""The key of the tokenised prediction in a generation's fields."""
# A match in a prediction is as good as one in the prompt that is this much longer.
PREDICTION_BONUS = 5
# From this length on, a match is a better bet than a draft model, and it costs nothing.
TRUSTED_MATCH = 8

Guesser: TypeAlias = Callable[[Sequence[Draft]], Mapping[int, Logits]]


@dataclass
class NgramProposer:
    """Finds the text that one choice seems to be repeating."""

    lookup: PromptLookup | None
    replies: EarlierReplies | None
    predicted: Predicted | None
    place: int = field(default=0, init=False)

    def match(self, draft: Draft) -> tuple[int, list[int]]:
        """The length of the match, and the tokens that follow it."""
        ids, best = draft.ids, (0, list[int]())
        if self.lookup:
            length, start = self.lookup.match(ids)
            best = (length, ids[start : start + draft.room].tolist()) if length else best
        reply = ids[max(draft.prompt_length, len(ids) - LONGEST_MATCH) :].tolist()
        if self.replies:
            earlier = self.replies.match(draft.generation.cache_scope, reply, draft.room)
            best = earlier if earlier[0] > best[0] else best
        if self.predicted:
            length, self.place = self.predicted.locate(reply, self.place)
            rest = self.predicted.tokens[self.place : self.place + draft.room]
            if length and rest and length + PREDICTION_BONUS > best[0]:
                best = length + PREDICTION_BONUS, rest
        return best


class Speculator(BatchDrafter):
    def __init__(self, replies: EarlierReplies | None, guess: Guesser | None, label: str) -> None:
        """`guess` gives a draft model's rows, or those of the model's own head."""
        self.guess, self._replies, self._label = guess, replies, label
        self._failures = 0  # In a row.
        self._proposers = WeakKeyDictionary[Draft, NgramProposer]()

    def extend(self, drafts: Sequence[Draft]) -> None:
        matches = {draft: self._proposer(draft).match(draft) for draft in drafts}
        if self.guess and self._failures < MOST_FAILURES:
            doubtful = [draft for draft in drafts if matches[draft][0] < TRUSTED_MATCH]
            for at, row in self._rows(self.guess, doubtful).items():
                doubtful[at].add_sample(row)
                del matches[doubtful[at]]
        for draft, (length, tokens) in matches.items():
            for matched, token in enumerate(tokens, length):
                draft.add(token, 1 - 1.7 / matched)

    def finish(self, draft: Draft) -> None:
        if self._replies and draft.generation.fields.get("prompt_lookup", True):
            reply = draft.ids[draft.prompt_length :].tolist()
            self._replies.add(draft.generation.cache_scope, reply)

    def _rows(self, guess: Guesser, drafts: list[Draft]) -> Mapping[int, Logits]:
        if not drafts:
            return {}
        try:
            rows, self._failures = guess(drafts), 0
        except Exception:
            rows, self._failures = {}, self._failures + 1
            is_over = self._failures == MOST_FAILURES
            outcome = "It is no longer used" if is_over else "Its requests go on"
            logger.exception("%s failed. %s.", self._label, outcome)
        return rows

    def _proposer(self, draft: Draft) -> NgramProposer:
        if draft not in self._proposers:
            fields = draft.generation.fields
            looks_up = fields.get("prompt_lookup", True)
            lookup, replies = (PromptLookup(), self._replies) if looks_up else (None, None)
            self._proposers[draft] = NgramProposer(
                lookup, replies, draft.generation.attached(Predicted)
            )
        return self._proposers[draft]


@dataclass(frozen=True)
class DraftModel:
    model: AuxiliaryModel

    def __call__(self, drafts: Sequence[Draft]) -> dict[int, Logits]:
        places = [at for at, it in enumerate(drafts) if len(it.ids) <= self.model.context_length]
        fitting = (drafts[at] for at in places)
        wanted = [(it.ids.astype(np.int64), it.generation.cache_scope) for it in fitting]
        return {places[at]: row for at, row in self.model.rows_in_one_pass(wanted).items()}

"""Drafts each token from the best bet: the prediction, earlier text, or a draft model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from gateway import AuxiliaryModel, BatchDrafter, Draft
from gateway_speculation.lookup import PromptLookup
from gateway_speculation.prediction import LONGEST_MATCH, Predicted

logger = logging.getLogger("gateway")

MOST_FAILURES = 3
PREDICTED = "speculation.predicted"
"""The key of the tokenised prediction in a generation's fields."""
# A match in a prediction is as good as one in the prompt that is this much longer.
PREDICTION_BONUS = 5
# From this length on, a match is a better bet than a draft model, and it costs nothing.
TRUSTED_MATCH = 8


@dataclass
class Copier:
    """Finds the text that one choice seems to be repeating."""

    lookup: PromptLookup | None
    predicted: Predicted | None
    place: int = field(default=0, init=False)

    def match(self, draft: Draft) -> tuple[int, list[int]]:
        """The length of the match, and the tokens that follow it."""
        ids, best = draft.ids, (0, list[int]())
        if self.lookup:
            length, start = self.lookup.match(ids)
            best = (length, ids[start : start + draft.room].tolist()) if length else best
        if self.predicted:
            reply = ids[max(draft.prompt_length, len(ids) - LONGEST_MATCH) :].tolist()
            length, self.place = self.predicted.locate(reply, self.place)
            rest = self.predicted.tokens[self.place : self.place + draft.room]
            if length and rest and length + PREDICTION_BONUS > best[0]:
                best = length + PREDICTION_BONUS, rest
        return best


class Speculator(BatchDrafter):
    def __init__(self, name: str = "", model: AuxiliaryModel | None = None) -> None:
        self.model, self._name = model, name
        self._failures = 0  # In a row.
        self._copiers = WeakKeyDictionary[Draft, Copier]()

    def extend(self, drafts: Sequence[Draft]) -> None:
        model, unmatched = self.model if self._failures < MOST_FAILURES else None, []
        for draft in drafts:
            length, tokens = self._copier(draft).match(draft)
            if model and length < TRUSTED_MATCH and len(draft.ids) <= model.context_length:
                unmatched.append(draft)
                continue
            for matched, token in enumerate(tokens, length):
                draft.add(token, 1 - 1.7 / matched)
        if model and unmatched:
            self._sample(model, unmatched)

    def _sample(self, model: AuxiliaryModel, drafts: Sequence[Draft]) -> None:
        wanted = [(it.ids.astype(np.int64), it.generation.cache_scope) for it in drafts]
        try:
            rows, self._failures = model.rows_in_one_pass(wanted), 0
        except Exception:
            rows, self._failures = {}, self._failures + 1
            is_over = self._failures == MOST_FAILURES
            outcome = "It is no longer used" if is_over else "Its requests go on"
            logger.exception("The draft model '%s' failed. %s.", self._name, outcome)
        for at, row in rows.items():
            drafts[at].add_sample(row)

    def _copier(self, draft: Draft) -> Copier:
        if draft not in self._copiers:
            fields = draft.generation.fields
            lookup = PromptLookup() if fields.get("prompt_lookup", True) else None
            self._copiers[draft] = Copier(lookup, fields.get(PREDICTED))
        return self._copiers[draft]

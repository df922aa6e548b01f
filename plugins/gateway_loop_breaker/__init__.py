"""vLLM's `repetition_detection`: ends a reply that loops, or closes thinking that does."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, model_validator

from gateway import Branch, Generation, MaskProcessor, Model, RequestObject, Tokenizer, hookimpl

FIELD = "repetition_detection"
LONGEST_PATTERN, MOST_COUNTED = 4096, 2**16


class Detection(RequestObject):
    max_pattern_size: int = Field(0, ge=0, le=LONGEST_PATTERN, description="0 turns it off.")
    min_pattern_size: int = Field(0, ge=0, description="In tokens. 0 means 1.")
    min_count: int = Field(0, ge=0, le=MOST_COUNTED, description="Copies in a row.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("min_pattern_size cannot exceed max_pattern_size")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("min_count must be at least 2")
        return self


class Fields(BaseModel, strict=True):
    repetition_detection: Detection | None = Field(None, description="Ends a reply that loops.")


class LoopBreaker(MaskProcessor):
    """Its arrays are replaced and never changed, so forks share them."""

    request_field = FIELD

    def __init__(self, asked: Detection, generation: Generation, tokenizer: Tokenizer) -> None:
        sizes = np.arange(1, asked.max_pattern_size + 1)
        never = np.iinfo(np.int64).max
        self._needed = np.where(
            sizes < asked.min_pattern_size, never, sizes * (asked.min_count - 1)
        )
        self._recent = np.full(len(sizes), -1)  # The latest first.
        # For each size, how many tokens in a row have equalled the one that far before them.
        self._runs = np.zeros(len(sizes), np.int64)
        self._aside, self._tokenizer = generation.outline.aside, tokenizer
        self._is_thinking = False
        self._closing: Sequence[int] = ()

    def bitmask(self, branch: Branch) -> NDArray[np.uint8] | None:
        if self._aside and branch.deltas:
            self._is_thinking = branch.deltas[-1].tokens[-1].part == self._aside.name
        if not self._closing:
            return None
        allowed = np.zeros(len(self._tokenizer.pieces), bool)
        allowed[self._closing[0]] = True
        return np.packbits(allowed, bitorder="little")

    def finish_reason(self, token: int) -> str | None:
        is_answering = not (self._is_thinking or self._closing)
        return "repetition" if is_answering and self._loops(self._runs_after(token)) else None

    def advance(self, token: int) -> None:
        if self._closing:
            self._closing = self._closing[1:]
            return
        self._runs = self._runs_after(token)
        self._recent = np.concatenate(([token], self._recent[:-1]))
        if self._aside and self._is_thinking and self._loops(self._runs):
            self._closing = self._tokenizer.encode(self._aside.closing, control=True)
            self._recent, self._runs = np.full_like(self._recent, -1), np.zeros_like(self._runs)

    def forced(self) -> Sequence[int]:
        return self._closing

    def fork(self) -> Self:
        return copy.copy(self)

    def _runs_after(self, token: int) -> NDArray[np.int64]:
        return np.where(self._recent == token, self._runs + 1, 0)

    def _loops(self, runs: NDArray[np.int64]) -> bool:
        return bool((runs >= self._needed).any())


@hookimpl
def gateway_request_fields() -> type[BaseModel]:
    return Fields


@hookimpl
def gateway_logits_processor(generation: Generation, model: Model) -> LoopBreaker | None:
    if not (asked := generation.fields.get(FIELD)) or not asked.max_pattern_size:
        return None
    return LoopBreaker(asked, generation, model.require_tokenizer(FIELD))

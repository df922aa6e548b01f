"""Against repeats: llama.cpp's DRY and `repeat_last_n`, and transformers' n-gram ban."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from gateway import (
    Branch,
    Generation,
    LogitsProcessor,
    MaskProcessor,
    Model,
    RequestError,
    Tokenizer,
    hookimpl,
    omit,
)

LONGEST = 64  # Of an n-gram, and of the part of a repeat that raises DRY's penalty.
LARGEST_PENALTY = 1e30


class Fields(BaseModel, strict=True):
    dry_multiplier: float = Field(0.0, ge=0, le=100, description="0 turns DRY off. Try 0.8.")
    dry_base: float = Field(1.75, ge=1, le=100)
    dry_allowed_length: int = Field(2, ge=1, le=LONGEST)
    dry_sequence_breakers: list[Annotated[str, Field(min_length=1, max_length=40)]] = Field(
        ["\n", ":", '"', "*"], max_length=64
    )
    dry_penalty_last_n: int = Field(-1, ge=-1, description="How far back DRY looks. -1 is all.")
    repeat_last_n: int = Field(-1, ge=-1, description="The same for `repetition_penalty`.")
    no_repeat_ngram_size: int = Field(0, ge=0, le=LONGEST, description="It counts the prompt too.")

    @staticmethod
    def defaults_for(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Mapping[str, Any]:
        is_on = {**defaults, **given}.get("dry_multiplier")
        return {name: it for name, it in defaults.items() if is_on or not name.startswith("dry_")}


def followers(ids: NDArray[np.int32], longest: int) -> Iterator[NDArray[np.int32]]:
    """For n from 1 up, the tokens that have followed the last n tokens before."""
    places = np.flatnonzero(ids[:-1] == ids[-1]) + 1 if len(ids) else np.empty(0, int)
    for length in range(1, longest + 1):
        if not len(places):
            return
        yield ids[places]
        places = places[places > length]
        places = places[ids[places - length - 1] == ids[-length - 1]]


class NoRepeatedNgrams(MaskProcessor):
    request_field = "no_repeat_ngram_size"

    def __init__(self, size: int, tokenizer: Tokenizer) -> None:
        self._size, self._vocabulary = size, len(tokenizer.pieces)

    def bitmask(self, branch: Branch) -> NDArray[np.uint8] | None:
        found = [branch.ids, *followers(branch.ids, self._size - 1)]
        if len(found) < self._size:
            return None
        allowed = np.ones(self._vocabulary, bool)
        allowed[found[-1]] = False
        return np.packbits(allowed, bitorder="little")


@dataclass(frozen=True)
class RecentPenalty(LogitsProcessor):
    """`repetition_penalty`, over the last few tokens only."""

    penalty: float
    window: int
    runs_at = "before_penalties"
    request_field = "repeat_last_n"

    def apply(self, logits: NDArray[np.float32], branch: Branch) -> None:
        values = logits[recent := branch.ids[-self.window :]]
        logits[recent] = np.where(values > 0, values / self.penalty, values * self.penalty)

    def fork(self) -> Self:
        return self


class Dry(LogitsProcessor):
    def __init__(self, fields: Fields, tokenizer: Tokenizer) -> None:
        self._fields, self._pieces = fields, tokenizer.pieces
        self._breakers = [each.encode() for each in fields.dry_sequence_breakers]

    def apply(self, logits: NDArray[np.float32], branch: Branch) -> None:
        fields, allowed = self._fields, self._fields.dry_allowed_length
        ids = (
            branch.ids[-fields.dry_penalty_last_n :]
            if fields.dry_penalty_last_n > 0
            else branch.ids
        )
        longest = self._since_a_breaker(ids[-allowed - LONGEST :].tolist())
        lengths = np.zeros(len(logits), np.uint8)
        for length, tokens in enumerate(followers(ids, longest), 1):
            lengths[tokens] = length
        for token in np.flatnonzero(lengths >= allowed).tolist():
            if not any(each in self._pieces[token] for each in self._breakers):
                penalty = fields.dry_multiplier * fields.dry_base ** (lengths.item(token) - allowed)
                logits[token] -= min(penalty, LARGEST_PENALTY)

    def fork(self) -> Self:
        return self

    def _since_a_breaker(self, tokens: list[int]) -> int:
        """How many of the last tokens follow the last breaker."""
        pieces = [self._pieces[token] for token in tokens]
        text = b"".join(pieces)
        ends = (at + len(each) for each in self._breakers if (at := text.rfind(each)) >= 0)
        clear = len(text) - max(ends, default=0)
        for count, piece in enumerate(reversed(pieces)):
            if (clear := clear - len(piece)) < 0:
                return count
        return len(tokens)


@hookimpl
def gateway_request_fields() -> type[BaseModel]:
    return Fields


@hookimpl
def gateway_prepare(generation: Generation, model: Model) -> Generation | None:
    """Takes the penalty over from the core, which counts the whole context."""
    window, sampling = generation.fields.get("repeat_last_n", -1), generation.sampling
    if window < 0 or sampling.repetition_penalty == 1:
        return None
    if window and (model.capabilities.renders_chats or not model.tokenizer):
        omit("repeat_last_n")
        return None
    if window:
        generation = generation.attach(RecentPenalty(sampling.repetition_penalty, window))
    sampling = sampling.model_copy(update={"repetition_penalty": 1.0})
    return replace(generation, sampling=sampling)


@hookimpl
def gateway_logits_processor(generation: Generation, model: Model) -> list[LogitsProcessor] | None:
    if not (given := Fields.model_fields.keys() & generation.fields.keys()):
        return None
    fields, processors = Fields.model_validate(generation.fields), list[LogitsProcessor]()
    if recent := generation.attached(RecentPenalty):
        processors.append(recent)
    if fields.dry_multiplier and fields.dry_penalty_last_n:
        processors.append(Dry(fields, model.require_tokenizer("dry_multiplier")))
    elif "dry_multiplier" not in given:
        for name in sorted(name for name in given if name.startswith("dry_")):
            raise RequestError(f"{name} needs a `dry_multiplier`.", param=name)
    if size := fields.no_repeat_ngram_size:
        processors.append(NoRepeatedNgrams(size, model.require_tokenizer("no_repeat_ngram_size")))
    return processors

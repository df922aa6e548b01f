"""Gives each of a request's sequences its companions, and gathers their rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from gateway.backend import Capacity
from gateway.decoding.arrays import fitted
from gateway.decoding.companions import Accompanied, AuxiliaryModel
from gateway.decoding.logits import Logits
from gateway.decoding.token_list import TokenList
from gateway.engine.prompt import EncodedPrompt
from gateway.engine.sequence import Sequence


@dataclass(frozen=True)
class EncodedCompanion:
    place: int
    """Its processor's, among the branch's."""
    prompt: EncodedPrompt
    model: AuxiliaryModel | None


def share_of_cache(
    capacity: Capacity, prompt: EncodedPrompt, companions: Iterable[EncodedCompanion]
) -> tuple[int, int]:
    """How many sequences a branch takes, and how many tokens of output the KV cache can hold."""
    prompts = [prompt, *(each.prompt for each in companions if not each.model)]
    return len(prompts), (capacity.tokens - sum(len(it.keys) for it in prompts)) // len(prompts)


def accompany(
    sequence: Sequence, parent: Sequence | None, companions: list[EncodedCompanion]
) -> Iterator[tuple[AuxiliaryModel | None, Sequence]]:
    for index, each in enumerate(companions):
        keys = np.concatenate((each.prompt.keys, sequence.branch.output), dtype=np.int64)
        own = Sequence(sequence.branch, each.prompt, TokenList(keys), len(keys), len(keys) - 1, [])
        if parent:
            own.inherit(parent.companions[index])
        sequence.companions += (own,)
        yield each.model, own


def row_of(sequence: Sequence, companions: list[EncodedCompanion]) -> Logits:
    row = sequence.rows[0]
    if not companions:
        return row
    pairs = zip(companions, sequence.companions, strict=True)
    size = len(row.values)
    return Accompanied(row, {it.place: fitted(own.rows[0].values, size) for it, own in pairs})

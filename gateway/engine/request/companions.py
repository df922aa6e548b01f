"""Gives each of a request's sequences its companions, and gathers their rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gateway.backend import Capacity
from gateway.decoding.arrays import fitted
from gateway.decoding.branch import CoreBranch
from gateway.decoding.companions import AuxiliaryModel, LogitsWithCompanions
from gateway.decoding.token_list import TokenList
from gateway.engine.prompt.encoded import EncodedPrompt
from gateway.engine.request.sequence import Sequence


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
    branch: CoreBranch,
    sequence: Sequence,
    parent: Sequence | None,
    companions: list[EncodedCompanion],
) -> Iterator[tuple[AuxiliaryModel | None, Sequence]]:
    for index, each in enumerate(companions):
        if parent and sequence.done:  # It waits along with its branch.
            own = replace(parent.companions[index])
        else:
            keys = np.concatenate((each.prompt.keys, branch.output), dtype=np.int64)
            length = len(keys)
            own = Sequence(branch, each.prompt, TokenList(keys), length, length - 1, [])
        if parent:
            own.inherit(parent.companions[index])
        sequence.companions += (own,)
        yield each.model, own


def join_rows(sequence: Sequence, companions: list[EncodedCompanion]) -> None:
    """Gives each of the rows that it has just received those of its companions."""
    for at, row in enumerate(sequence.rows):
        if not isinstance(row, LogitsWithCompanions):
            pairs, size = zip(companions, sequence.companions, strict=True), len(row.values)
            beside = {it.place: fitted(own.rows[at].values, size) for it, own in pairs}
            sequence.rows[at] = LogitsWithCompanions(row, beside)

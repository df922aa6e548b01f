"""Applies a branch's processors to a row, stage by stage."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, get_args

import numpy as np

from gateway.decoding.arrays import Floats
from gateway.decoding.logits import DeadEnd, Logits
from gateway.decoding.processors import LogitsProcessor, Stage
from gateway.errors import GatewayError

if TYPE_CHECKING:
    from gateway.decoding.branch import Branch

STAGES: tuple[Stage, ...] = get_args(Stage)


def in_order(processors: Sequence[LogitsProcessor]) -> list[LogitsProcessor]:
    return sorted(processors, key=lambda processor: STAGES.index(processor.runs_at))


def apply_stages(
    stages: Sequence[Stage],
    processors: Sequence[LogitsProcessor],
    logits: Logits,
    companions: Mapping[int, Floats | None] | None,
    branch: "Branch",
    masked_by: str | None = None,
) -> Logits:
    """`masked_by` is a field that has already forbidden tokens of this row."""
    places = [place for place, each in enumerate(processors) if each.runs_at in stages]
    if not places or isinstance(logits, DeadEnd):
        return logits
    values = logits.values.copy()
    for place in places:
        if not (processor := processors[place]).companion:
            processor.apply(values, branch)
        elif companions is None:
            raise GatewayError(f"{processor} needs the row that the engine gave to the search.")
        elif (companion := companions[place]) is not None:
            processor.combine(values, companion, branch)
        if (peak := values.max()) == -np.inf:
            earlier = reversed(processors[: place + 1])
            fields = [
                masked_by,
                *(it.request_field for it in earlier if it.runs_at == "with_masks"),
            ]
            return DeadEnd(values, str(processor), [*filter(None, fields)])
        if not np.isfinite(peak) and np.isfinite(logits.values.max()):
            raise GatewayError(f"{processor} set a logit to {peak}.")
    return Logits(values)

"""Prompt lookup: where a reply repeats earlier text, what followed that text is the draft."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from gateway import Drafter, Generation, hookimpl

SHORTEST_MATCH, LONGEST_MATCH = 3, 16


class Fields(BaseModel, strict=True):
    prompt_lookup: bool = Field(
        True, description="Speculate from earlier text. It changes no reply."
    )


@hookimpl
def gateway_request_fields() -> type[BaseModel]:
    return Fields


# Last, so that a plugin with a better drafter takes its place.
@hookimpl(trylast=True)
def gateway_drafter(generation: Generation) -> Drafter | None:
    return look_up if generation.fields.get("prompt_lookup", True) else None


def look_up(ids: NDArray[np.int32], most: int) -> Sequence[int]:
    """What followed the latest of the longest matches. A longer match earns a longer draft."""
    ends, length = np.arange(len(ids) - 1), 0
    while length < min(LONGEST_MATCH, len(ids)):
        longer = ends[(ends >= length) & (ids[ends - length] == ids[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    if length < SHORTEST_MATCH:
        return ()
    start = ends[-1] + 1
    return list(ids[start : start + min(most, length - 1)].tolist())

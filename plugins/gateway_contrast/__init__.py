"""`contrast_model`: contrastive decoding, by the formula of O'Brien and Lewis (2023)."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from gateway import (
    AuxiliaryModel,
    AuxiliaryName,
    Branch,
    Companion,
    Generation,
    Logits,
    LogitsProcessor,
    Model,
    RequestError,
    hookimpl,
)

FIELD = "contrast_model"
LOWEST_LOGPROB = -100  # A token that the small model lacks would otherwise win outright.


class Fields(BaseModel, strict=True):
    contrast_model: AuxiliaryName = Field(False, description="A smaller model, to be unlike.")
    contrast_weight: float = Field(0.5, ge=0, le=10)
    contrast_cutoff: float = Field(
        0.1, gt=0, le=1, description="Tokens below this share of the best one's chance are dropped."
    )

    @staticmethod
    def defaults_for(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Mapping[str, Any]:
        return defaults if FIELD in {**defaults, **given} else {}


class Contrast(LogitsProcessor):
    runs_at = "after_masks"  # Or the cut-off could leave a grammar no token.
    request_field = FIELD

    def __init__(self, smaller: AuxiliaryModel, fields: Fields) -> None:
        self.companion = Companion(slice(None), smaller)
        self._weight, self._cutoff = fields.contrast_weight, math.log(fields.contrast_cutoff)

    def combine(
        self, logits: NDArray[np.float32], companion: NDArray[np.float32], branch: Branch
    ) -> None:
        plausible = np.flatnonzero(logits >= logits.max() + self._cutoff)
        smaller = Logits(companion).normalized().values[plausible].clip(LOWEST_LOGPROB)
        scores = (1 + self._weight) * logits[plausible] - self._weight * smaller
        logits.fill(-np.inf)
        logits[plausible] = scores

    def fork(self) -> Self:
        return self


@hookimpl
def gateway_request_fields() -> type[BaseModel]:
    return Fields


@hookimpl
def gateway_logits_processor(generation: Generation, model: Model) -> Contrast | None:
    if not (given := Fields.model_fields.keys() & generation.fields.keys()):
        return None
    if FIELD not in given:
        raise RequestError(f"{min(given)} needs a `{FIELD}`.", param=min(given))
    fields = Fields.model_validate(generation.fields)
    return Contrast(model.auxiliary(name), fields) if (name := fields.contrast_model) else None

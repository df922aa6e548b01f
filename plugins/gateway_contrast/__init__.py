"""`contrast_model`: contrastive decoding, by the formula of O'Brien and Lewis (2023)."""

import asyncio
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from gateway import (
    Branch,
    Companion,
    CompanionModel,
    Gateway,
    Generation,
    Logits,
    LogitsProcessor,
    Model,
    RequestError,
    hookimpl,
)
from gateway_contrast.amateurs import FIELD, Amateurs

LOWEST_LOGPROB = -100  # A token that the small model lacks would otherwise win outright.


class Fields(BaseModel, strict=True):
    contrast_model: str | Literal[False] = Field(
        False, description="A smaller model, to be unlike."
    )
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

    def __init__(self, amateur: CompanionModel, fields: Fields) -> None:
        self.companion = Companion(slice(None), amateur)
        self._weight, self._cutoff = fields.contrast_weight, math.log(fields.contrast_cutoff)

    def combine(
        self, logits: NDArray[np.float32], companion: NDArray[np.float32], branch: Branch
    ) -> None:
        plausible = np.flatnonzero(logits >= logits.max() + self._cutoff)
        amateur = Logits(companion).normalized().values[plausible].clip(LOWEST_LOGPROB)
        scores = (1 + self._weight) * logits[plausible] - self._weight * amateur
        logits.fill(-np.inf)
        logits[plausible] = scores

    def fork(self) -> Self:
        return self


class ContrastiveDecoding:
    def __init__(self) -> None:
        self._amateurs: dict[Model, Amateurs] = {}

    @hookimpl
    def gateway_request_fields(self) -> type[BaseModel]:
        return Fields

    @hookimpl
    def gateway_lifespan(self, gateway: Gateway) -> None:
        self._gateway = gateway

    @hookimpl
    @contextmanager
    def gateway_model_lifespan(self, model: Model) -> Iterator[None]:
        with closing(Amateurs(self._gateway, model)) as self._amateurs[model]:
            try:
                yield
            finally:
                del self._amateurs[model]

    @hookimpl(tryfirst=True)
    def gateway_choose_model(self, generation: Generation, models: Sequence[Model]) -> None:
        """The key is known here, and the model's defaults are not yet among the fields."""
        name, allowed = generation.fields.get(FIELD), self._gateway.allowed_models()
        if name and allowed is not None and name not in allowed:
            message = f"{FIELD}: this key may not use '{name}'."
            raise RequestError(message, param=FIELD, code="model_not_allowed", status=403)

    @hookimpl
    async def gateway_logits_processor(
        self, generation: Generation, model: Model
    ) -> Contrast | None:
        if not (given := Fields.model_fields.keys() & generation.fields.keys()):
            return None
        if FIELD not in given:
            raise RequestError(f"{min(given)} needs a `{FIELD}`.", param=min(given))
        fields, amateurs = Fields.model_validate(generation.fields), self._amateurs[model]
        if (name := fields.contrast_model) is False:
            return None
        return Contrast(amateurs.get(name) or await asyncio.to_thread(amateurs.load, name), fields)

"""llama.cpp's filters (top-n-sigma, typical-p, XTC and more), and vLLM's `allowed_token_ids`."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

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
)
from gateway_filters.adaptive import DynamicTemperature, Floats, Mirostat


class Fields(BaseModel, strict=True):
    allowed_token_ids: list[int] | None = Field(None, min_length=1, max_length=2**18)
    top_n_sigma: float = Field(0.0, ge=-1, le=100, description="0 and -1 mean no filter.")
    typical_p: float = Field(1.0, gt=0, le=1)
    xtc_probability: float = Field(0.0, ge=0, le=1)
    xtc_threshold: float = Field(0.1, ge=0, le=1)
    dynatemp_range: float = Field(0.0, ge=0, le=10, description="Around the temperature.")
    dynatemp_exponent: float = Field(1.0, ge=0, le=100)
    mirostat: int = Field(0, ge=0, le=2, description="Its version. 0 is off.")
    mirostat_tau: float = Field(5.0, ge=0, le=100, description="The surprise to aim at, in bits.")
    mirostat_eta: float = Field(0.1, ge=0, le=10)

    @staticmethod
    def defaults_for(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Mapping[str, Any]:
        is_on = {**defaults, **given}.get("xtc_probability")
        return {name: it for name, it in defaults.items() if is_on or not name.startswith("xtc_")}


class AllowedTokens(MaskProcessor):
    request_field = "allowed_token_ids"

    def __init__(self, tokens: list[int], tokenizer: Tokenizer) -> None:
        if problem := tokenizer.unknown_id(tokens):
            raise RequestError(f"allowed_token_ids: {problem}", param="allowed_token_ids")
        allowed = np.zeros(len(tokenizer.pieces), bool)
        allowed[tokens] = True
        self._bitmask = np.packbits(allowed, bitorder="little")

    def bitmask(self, branch: Branch) -> NDArray[np.uint8]:
        return self._bitmask

    def fork(self) -> Self:
        return self


@dataclass
class TopNSigma(LogitsProcessor):
    """Keeps the tokens within so many standard deviations of the best."""

    sigmas: float
    runs_at = "after_masks"
    request_field = "top_n_sigma"

    def apply(self, logits: Floats, branch: Branch) -> None:
        live = logits if logits.min() > -np.inf else logits[logits > -np.inf]
        with np.errstate(over="ignore", invalid="ignore"):
            np.putmask(logits, logits < logits.max() - self.sigmas * live.std(), -np.inf)


@dataclass
class Typical(LogitsProcessor):
    """Keeps the tokens whose surprise is nearest to the entropy, until they hold this mass."""

    mass: float
    runs_at = "after_filters"
    request_field = "typical_p"

    def apply(self, logits: Floats, branch: Branch) -> None:
        gaps = np.maximum(logits - logits.max(), -80)
        chances = np.exp(gaps)
        chances /= chances.sum()
        distances = np.abs(gaps - np.einsum("i,i", chances, gaps))
        # Only the nearest are sorted: the radius doubles until it has enough of them.
        radius = 1.0
        while radius < 80 and np.einsum("i,i", chances, distances <= radius) <= self.mass:
            radius *= 2
        near = np.flatnonzero(distances <= radius)
        near = near[distances[near].argsort()]
        kept = near[: chances[near].cumsum().searchsorted(self.mass, "right") + 1]
        values = logits[kept]
        logits.fill(-np.inf)
        logits[kept] = values


@dataclass
class ExcludeTopChoices(LogitsProcessor):
    """Now and then, drops all the likely tokens but the least likely of them."""

    probability: float
    threshold: float
    runs_at = "after_filters"
    request_field = "xtc_probability"

    def apply(self, logits: Floats, branch: Branch) -> None:
        if branch.random("xtc").random() < self.probability:
            weights = np.exp(np.maximum(logits - logits.max(), -80))
            likely = np.flatnonzero(weights >= max(self.threshold * weights.sum(), 1e-30))
            logits[likely[logits[likely].argsort()[1:]]] = -np.inf


@hookimpl
def gateway_request_fields() -> type[BaseModel]:
    return Fields


@hookimpl
async def gateway_logits_processor(
    generation: Generation, model: Model
) -> list[LogitsProcessor] | None:
    def value_of(name: str) -> float:
        return float(given.get(name, Fields.model_fields[name].default))

    given, processors = generation.fields, list[LogitsProcessor]()
    if tokens := given.get("allowed_token_ids"):
        tokenizer = model.require_tokenizer("allowed_token_ids")
        processors.append(await asyncio.to_thread(AllowedTokens, tokens, tokenizer))
    if (sigmas := given.get("top_n_sigma", 0)) > 0:
        processors.append(TopNSigma(sigmas))
    if (mass := given.get("typical_p", 1)) < 1:
        processors.append(Typical(mass))
    if probability := given.get("xtc_probability"):
        processors.append(ExcludeTopChoices(probability, value_of("xtc_threshold")))
    elif probability is None and "xtc_threshold" in given:
        raise RequestError("xtc_threshold needs an `xtc_probability`.", param="xtc_threshold")
    if (temperature := generation.sampling.temperature) and (range := given.get("dynatemp_range")):
        processors.append(DynamicTemperature(temperature, range, value_of("dynatemp_exponent")))
    if temperature and (version := given.get("mirostat")):
        tau = value_of("mirostat_tau")
        processors.append(Mirostat(version, tau, value_of("mirostat_eta"), 2 * tau))
    return processors or None

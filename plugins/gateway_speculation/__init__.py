"""Speculative decoding: drafts from earlier text, from a `prediction`, or from a smaller model."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from pydantic import BaseModel, Field

from gateway import (
    AuxiliaryName,
    BatchDrafter,
    Generation,
    Model,
    RequestError,
    Transform,
    UnsupportedError,
    hookimpl,
)
from gateway_speculation.drafter import PREDICTED, Speculator
from gateway_speculation.prediction import Predicted, Prediction, count_predicted

LONGEST_PREDICTION = 2**20


class Fields(BaseModel, strict=True):
    prompt_lookup: bool = Field(
        True, description="Speculate from earlier text. It changes no reply."
    )
    draft_model: AuxiliaryName = Field(
        False, description="A smaller model that drafts tokens. It changes no reply."
    )


class ChatFields(Fields):
    prediction: Prediction | None = Field(None, description="Text that the reply may repeat.")


class Speculation:
    def __init__(self) -> None:
        # For each model, by the name of the draft model, if there is one.
        self._drafters: dict[Model, dict[str, Speculator]] = {}

    @hookimpl
    def gateway_request_fields(self, dialect: str) -> type[BaseModel]:
        return ChatFields if dialect == "chat" else Fields

    @hookimpl
    @contextmanager
    def gateway_model_lifespan(self, model: Model) -> Iterator[None]:
        self._drafters[model] = {"": Speculator()}
        try:
            yield
        finally:
            del self._drafters[model]

    @hookimpl
    async def gateway_prepare(self, generation: Generation, model: Model) -> Generation | None:
        if generation.fields.get("draft_model") and not model.generator.checks_drafts:
            raise UnsupportedError("draft_model", "it checks no drafts")
        if not (prediction := generation.fields.get("prediction")):
            return None
        if not generation.renders_here:
            raise UnsupportedError("prediction", "the server would not apply it")
        if len(text := prediction.text) > LONGEST_PREDICTION:
            message = f"prediction: it may have {LONGEST_PREDICTION} characters at most."
            raise RequestError(message, param="prediction", code="limit_exceeded")
        encode = model.require_tokenizer("prediction").encode
        predicted = await asyncio.to_thread(lambda: Predicted(encode(text, control=False)))
        return replace(generation, fields={**generation.fields, PREDICTED: predicted})

    # Last, so that a plugin with a better drafter takes its place.
    @hookimpl(trylast=True)
    def gateway_drafter(self, generation: Generation, model: Model) -> BatchDrafter | None:
        fields, drafters = generation.fields, self._drafters.get(model, {})
        if not (name := fields.get("draft_model")):
            is_wanted = fields.get("prompt_lookup", True) or PREDICTED in fields
            return drafters.get("") if is_wanted else None
        if not (small := model.auxiliary(name)).can_trim:
            message = f"draft_model: '{name}' cannot roll back, so it cannot draft."
            raise RequestError(message, param="draft_model")
        if name not in drafters or drafters[name].model is not small:
            drafters[name] = Speculator(name, small)
        return drafters[name]

    @hookimpl
    def gateway_transform(self, generation: Generation) -> Transform | None:
        predicted = generation.fields.get(PREDICTED)
        return partial(count_predicted, predicted) if predicted else None

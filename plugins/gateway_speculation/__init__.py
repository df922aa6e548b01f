"""Speculative decoding: drafts from earlier text, a `prediction`, or a cheaper model."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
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
from gateway_speculation.drafter import DraftModel, Guesser, Speculator
from gateway_speculation.prediction import Predicted, Prediction, count_predicted
from gateway_speculation.replies import EarlierReplies

LONGEST_PREDICTION = 2**20


class Fields(BaseModel, strict=True):
    prompt_lookup: bool = Field(True, description="Speculate from earlier text, for speed.")
    draft_model: AuxiliaryName = Field(
        False, description="A smaller model that drafts tokens, for speed."
    )


class ChatFields(Fields):
    prediction: Prediction | None = Field(None, description="Text that the reply may repeat.")


class Speculation:
    def __init__(self) -> None:
        # For each model, by the name of the draft model, if there is one.
        self._drafters: dict[Model, dict[str, Speculator]] = {}
        self._replies: dict[Model, EarlierReplies | None] = {}

    @hookimpl
    def gateway_request_fields(self, dialect: str) -> type[BaseModel]:
        return ChatFields if dialect == "chat" else Fields

    @hookimpl
    @contextmanager
    def gateway_model_lifespan(self, model: Model) -> Iterator[None]:
        # A deterministic model's passes must not depend on other requests.
        self._replies[model] = None if model.settings.deterministic else EarlierReplies()
        self._drafters[model] = {}
        try:
            yield
        finally:
            del self._drafters[model], self._replies[model]

    @hookimpl
    async def gateway_prepare(self, generation: Generation, model: Model) -> Generation | None:
        if generation.fields.get("draft_model") and not model.capabilities.checks_drafts:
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
        return generation.attach(predicted)

    # Last, so that a plugin with a better drafter takes its place.
    @hookimpl(trylast=True)
    def gateway_drafter(self, generation: Generation, model: Model) -> BatchDrafter | None:
        fields, drafters = generation.fields, self._drafters.get(model, {})
        guess: Guesser | None = model.generator.draft_head
        label = "The model's MTP head"
        if name := fields.get("draft_model") or "":
            if not (small := model.auxiliary(name)).can_roll_back:
                message = f"draft_model: '{name}' cannot roll back, so it cannot draft."
                raise RequestError(message, param="draft_model")
            guess, label = DraftModel(small), f"The draft model '{name}'"
        if not (guess or fields.get("prompt_lookup", True) or generation.attached(Predicted)):
            return None
        if name not in drafters or drafters[name].guess != guess:
            drafters[name] = Speculator(self._replies.get(model), guess, label)
        return drafters[name]

    @hookimpl
    def gateway_transform(self, generation: Generation) -> Transform | None:
        predicted = generation.attached(Predicted)
        return partial(count_predicted, predicted) if predicted else None

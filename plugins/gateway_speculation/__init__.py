"""Speculative decoding: drafts from earlier text, from a `prediction`, or from a smaller model."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal

from pydantic import BaseModel, Field

from gateway import (
    BatchDrafter,
    Gateway,
    Generation,
    Model,
    RequestError,
    Transform,
    UnsupportedError,
    hookimpl,
)
from gateway_speculation.drafter import PREDICTED, Speculator
from gateway_speculation.loading import Drafts
from gateway_speculation.prediction import Predicted, Prediction, count_predicted

LONGEST_PREDICTION = 2**20


class Fields(BaseModel, strict=True):
    prompt_lookup: bool = Field(
        True, description="Speculate from earlier text. It changes no reply."
    )
    draft_model: str | Literal[False] = Field(
        False, description="A smaller model that drafts tokens. It changes no reply."
    )


class ChatFields(Fields):
    prediction: Prediction | None = Field(None, description="Text that the reply may repeat.")


class Speculation:
    def __init__(self) -> None:
        self._drafts: dict[Model, Drafts] = {}
        self._copying: dict[Model, Speculator] = {}

    @hookimpl
    def gateway_request_fields(self, dialect: str) -> type[BaseModel]:
        return ChatFields if dialect == "chat" else Fields

    @hookimpl
    def gateway_lifespan(self, gateway: Gateway) -> None:
        self._gateway = gateway

    @hookimpl
    @contextmanager
    def gateway_model_lifespan(self, model: Model) -> Iterator[None]:
        with closing(Drafts(self._gateway, model)) as drafts:
            # A draft model's own rounding depends on its batch, and would change the model's.
            if model.generator.checks_drafts and not model.settings.deterministic:
                if name := _usual_draft(model):
                    drafts.load_usual(name)
                self._drafts[model] = drafts
            self._copying[model] = Speculator()
            try:
                yield
            finally:
                self._drafts.pop(model, None)
                del self._copying[model]

    @hookimpl(tryfirst=True)
    def gateway_choose_model(self, generation: Generation, models: Sequence[Model]) -> None:
        """The key is known here, and the model's defaults are not yet among the fields."""
        name, allowed = generation.fields.get("draft_model"), self._gateway.allowed_models()
        if not name or allowed is None or name in allowed:
            return
        own = (it for it in models if {it.name, *it.settings.adapters}.intersection(allowed))
        if name not in map(_usual_draft, own):
            message = f"draft_model: this key may not use '{name}'."
            raise RequestError(message, param="draft_model", code="model_not_allowed", status=403)

    @hookimpl
    async def gateway_prepare(self, generation: Generation, model: Model) -> Generation | None:
        if generation.fields.get("draft_model") and model not in self._drafts:
            raise UnsupportedError("draft_model", "it checks no drafts, or is deterministic")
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
    async def gateway_drafter(self, generation: Generation, model: Model) -> BatchDrafter | None:
        fields = generation.fields
        if (name := fields.get("draft_model")) and (drafts := self._drafts.get(model)):
            return drafts.loaded(name) or await asyncio.to_thread(drafts.load_other, name)
        is_wanted = fields.get("prompt_lookup", True) or PREDICTED in fields
        return self._copying.get(model) if is_wanted else None

    @hookimpl
    def gateway_transform(self, generation: Generation) -> Transform | None:
        predicted = generation.fields.get(PREDICTED)
        return partial(count_predicted, predicted) if predicted else None


def _usual_draft(model: Model) -> str | None:
    return model.settings.defaults.get("draft_model") or None

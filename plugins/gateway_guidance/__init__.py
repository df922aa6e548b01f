"""`guidance_scale`: classifier-free guidance, as in transformers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from gateway import (
    Branch,
    Chat,
    Companion,
    Generation,
    Logits,
    LogitsProcessor,
    RequestError,
    RequestObject,
    hookimpl,
)


class Message(RequestObject):
    role: Literal["system", "user", "assistant"]
    content: str


class Fields(BaseModel, strict=True):
    guidance_scale: float = Field(
        1.0, ge=0, le=30, description="Above 1, steers away from `negative_prompt`."
    )
    negative_prompt: str | None = Field(None, description="By default, the prompt's last token.")

    @staticmethod
    def defaults_for(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Mapping[str, Any]:
        return defaults if "guidance_scale" in {**defaults, **given} else {}


class ChatFields(Fields):
    negative_prompt: str | list[Message] | None = Field(  # type: ignore[assignment]
        None, description="Messages, or a user's one message."
    )


class Guidance(LogitsProcessor):
    runs_at = "before_penalties"

    def __init__(self, scale: float, negative: Chat | str | None) -> None:
        self.companion = Companion(slice(-1, None) if negative is None else negative)
        self.request_field = "guidance_scale" if negative is None else "negative_prompt"
        self._scale = scale

    def combine(
        self, logits: NDArray[np.float32], companion: NDArray[np.float32], branch: Branch
    ) -> None:
        own, other = (Logits(each).normalized().values for each in (logits, companion))
        with np.errstate(invalid="ignore"):  # A token that the model suppresses is -inf in both.
            logits[:] = other + self._scale * (own - other)
        np.putmask(logits, ~np.isfinite(logits), -np.inf)

    def fork(self) -> Self:
        return self


@hookimpl
def gateway_request_fields(dialect: str) -> type[BaseModel]:
    return ChatFields if dialect == "chat" else Fields


@hookimpl
def gateway_logits_processor(generation: Generation) -> Guidance | None:
    scale = generation.fields.get("guidance_scale")
    negative = generation.fields.get("negative_prompt") or None
    if scale is None and negative is not None:
        raise RequestError("negative_prompt needs a `guidance_scale`.", param="negative_prompt")
    if scale is None or scale == 1:
        return None
    if negative is not None and isinstance(chat := generation.prompt, Chat):
        negative = _as_a_chat(negative, chat)
    return Guidance(scale, negative)


def _as_a_chat(negative: str | list[Message], like: Chat) -> Chat:
    messages = [Message(role="user", content=negative)] if isinstance(negative, str) else negative
    turns = tuple(each.model_dump() for each in messages)
    return replace(like, messages=turns, add_generation_prompt=True, continue_final_message=False)

"""Prompt lookup: where a reply repeats earlier text, what followed that text is the draft."""

from pydantic import BaseModel, Field

from gateway import Drafter, Generation, hookimpl
from gateway_speculation.lookup import PromptLookup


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
    return PromptLookup() if generation.fields.get("prompt_lookup", True) else None

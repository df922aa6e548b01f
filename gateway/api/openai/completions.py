"""/v1/completions"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from gateway.api.openai.request import GenerationRequest, Json
from gateway.api.tensors import read_embeddings
from gateway.errors import RequestError
from gateway.events import Delta
from gateway.generation import AnyPrompt, Generation

EncodedRows = str | list[str] | list[list[float]] | list[list[list[float]]]


class CompletionRequest(GenerationRequest):
    dialect = "completions"
    path = "/v1/completions"
    id_prefix = "cmpl"
    content = "tensors"
    reply_object = chunk_object = "text_completion"

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time"}]})

    prompt: str | list[str] | list[int] | list[list[int]] = Field(
        "", description="Required, unless there is `prompt_embeds`."
    )
    prompt_embeds: Annotated[
        list[Any], BeforeValidator(read_embeddings, json_schema_input_type=EncodedRows)
    ] = Field(
        default_factory=list,
        description="Rows in place of tokens: nested lists, or a `torch.save` file in base64.",
    )
    max_tokens: int | None = Field(16, ge=0, description="Capped at the end of the context.")

    def generations(self, fields: Mapping[str, Any], **usual: Any) -> list[Generation]:
        prompts = [*self.prompt_embeds, *_each(self.prompt)]
        if self.prompt == "" and fields.get("suffix"):  # The hole is at the start of the text.
            prompts.append("")
        # The SDK insists on a `prompt`, so an empty one beside embeddings stands for none.
        if not prompts:
            raise RequestError("prompt: this is required, and cannot be empty.", param="prompt")
        shared = self._completed(Generation(""), fields, usual)
        return [replace(shared, prompt=prompt) for prompt in prompts]

    def prompt_count(self) -> int:
        is_batch = isinstance(self.prompt, list) and not isinstance(next(iter(self.prompt), 0), int)
        return len(self.prompt_embeds) + (len(self.prompt) if is_batch else bool(self.prompt))

    def choice_content(self, delta: Delta) -> Json:
        return {"text": delta.text}


def _each(prompt: str | list[str] | list[int] | list[list[int]]) -> list[AnyPrompt]:
    if isinstance(prompt, str):
        return [prompt] if prompt else []
    if ids := tuple(item for item in prompt if isinstance(item, int)):
        return [ids]
    return [
        item if isinstance(item, str) else tuple(item)
        for item in prompt
        if not isinstance(item, int)
    ]

"""/v1/completions"""

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from gateway.api.body import Body
from gateway.api.openai.dialect import Dialect, Json
from gateway.api.tensors import read_embeddings
from gateway.errors import RequestError
from gateway.events import Delta
from gateway.generation import AnyPrompt

EncodedRows = str | list[str] | list[list[float]] | list[list[list[float]]]


class CompletionRequest(Body):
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


class CompletionDialect(Dialect[CompletionRequest]):
    name = "completions"
    path = "/v1/completions"
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"
    body = CompletionRequest

    def prompts(self, body: CompletionRequest) -> list[AnyPrompt]:
        # The SDK insists on a `prompt`, so an empty one beside embeddings stands for none.
        if not body.prompt and not body.prompt_embeds:
            raise RequestError("prompt: this is required, and cannot be empty.", param="prompt")
        return [*body.prompt_embeds, *_each(body.prompt)]

    def count(self, body: CompletionRequest) -> int:
        is_batch = isinstance(body.prompt, list) and not isinstance(next(iter(body.prompt), 0), int)
        return len(body.prompt_embeds) + (len(body.prompt) if is_batch else bool(body.prompt))

    def content(self, delta: Delta) -> Json:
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

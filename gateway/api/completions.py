"""/v1/completions"""

from pydantic import ConfigDict, Field

from gateway.api.body import Body
from gateway.api.dialect import Dialect, Json
from gateway.errors import RequestError
from gateway.events import Delta


class CompletionRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time"}]})

    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: int | None = Field(16, ge=0, description="Capped at the end of the context.")


class CompletionDialect(Dialect[CompletionRequest]):
    route = "completions"
    path = "/v1/completions"
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"
    body = CompletionRequest

    def prompts(self, body: CompletionRequest) -> list[str | tuple[int, ...]]:
        if isinstance(body.prompt, str):
            return [body.prompt]
        if not body.prompt:
            raise RequestError("prompt: the list is empty.", param="prompt")
        if ids := tuple(item for item in body.prompt if isinstance(item, int)):
            return [ids]
        return [
            item if isinstance(item, str) else tuple(item)
            for item in body.prompt
            if not isinstance(item, int)
        ]

    def content(self, delta: Delta) -> Json:
        return {"text": delta.text}

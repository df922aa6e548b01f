"""The body of `/v1/responses`, and the generation that it means."""

from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, Field
from pydantic.json_schema import SkipJsonSchema

from gateway import (
    Generation,
    Hint,
    ReplyFormat,
    RequestObject,
    Sampling,
    Thinking,
    omit,
    read_object,
)
from gateway_responses.configuration import Configuration
from gateway_responses.items import Json, read_input, refusal, with_paths
from gateway_responses.tools import Toolbox

LOGPROBS, PACKED_REASONING = "message.output_text.logprobs", "reasoning.encrypted_content"
MOST_ITEMS = 2**14
# Each with the values that ask for nothing, and what to do instead.
NOT_OFFERED: dict[str, tuple[tuple[object, ...], str]] = {
    "conversation": ((), "this server keeps no conversations. Use `previous_response_id`"),
    "prompt": ((), "this server stores no prompts. Send the text as `instructions`"),
    "background": ((False,), "a response ends with its request. Use `stream` for a long reply"),
    "n": ((1,), "a response has one output. Send several requests"),
}
# A chat's fields that have another name here.
REFUSED = ("messages", "max_tokens", "max_completion_tokens")
PARAMS = {
    "messages.*": "input",
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
}
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Auto: TypeAlias = Annotated[Literal["auto"] | None, Hint]


class Text(RequestObject):
    format: Json | None = None
    verbosity: Annotated[Literal["medium"] | None, Hint] = None


class Reasoning(RequestObject):
    effort: Annotated[Effort | None, Hint] = None
    summary: Auto = Field(None, description="The whole text is given instead.")
    generate_summary: Auto = None
    context: Auto = None


class Format(RequestObject):
    type: Literal["text", "json_object", "json_schema"]
    schema_: Json | None = Field(None, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True


class StreamOptions(RequestObject):
    include_obfuscation: Annotated[Literal[False], Hint] = False
    include_usage: bool = Field(True, description="The last event always has it.")


class PromptCacheOptions(BaseModel, strict=True, extra="allow"):
    prewarm: bool | None = Field(None, description="Cache the prompt, and generate nothing.")


class ResponseRequest(BaseModel, strict=True, extra="allow"):
    """Further fields, such as `seed` and `use_beam_search`, mean what they do in a chat."""

    model: str = "default"
    input: Annotated[list[Json], Field(max_length=MOST_ITEMS)] | str = Field(
        [], examples=["Hello!"]
    )
    previous_response_id: str | None = None
    store: bool = True
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = Field(None, description="It limits only hosted tools.")
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field([], description="`message.output_text.logprobs` adds logprobs.")
    top_logprobs: int | None = Field(None, ge=0, le=20)
    metadata: dict[str, str] = {}
    client_metadata: Json = Field({}, description="It has no effect.")
    stream: bool = False
    stream_options: StreamOptions | None = None
    prompt_cache_options: PromptCacheOptions | None = None
    truncation: Annotated[Literal["disabled"], Hint] = "disabled"
    # Only their idle values pass.
    conversation: SkipJsonSchema[Any] = None
    prompt: SkipJsonSchema[Any] = None
    background: SkipJsonSchema[Any] = None
    n: SkipJsonSchema[Any] = None

    @property
    def only_prewarms(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)


def as_generation(
    body: ResponseRequest, earlier: list[Json], own: list[Json]
) -> tuple[Toolbox, Generation]:
    for name, (idle, advice) in NOT_OFFERED.items():
        if name in body.model_fields_set and getattr(body, name) not in idle:
            raise refusal(name, advice, code="unsupported_parameter")
    given = body.model_fields_set
    is_scored = body.top_logprobs or LOGPROBS in body.include
    omit(*(each for each in body.include if each not in (LOGPROBS, PACKED_REASONING)))
    settings = Configuration(body.tools, body.text.format, body.reasoning.effort)
    for path, item in with_paths(earlier, own):
        settings.apply(item, path)
    tools = Toolbox(settings.tools)
    if not (messages := read_input(body.instructions, earlier, own)):
        raise refusal("input", "it has nothing for the model to read")
    sampling = body.model_dump(include={"temperature", "top_p"}, exclude_none=True)
    if body.only_prewarms:
        sampling |= {"max_tokens": 0, "min_tokens": 0}
    elif body.max_output_tokens is not None:
        sampling["max_tokens"] = body.max_output_tokens
    toolset = tools.choosing(body.tool_choice if "tool_choice" in given else None)
    if "parallel_tool_calls" in given:
        toolset = replace(toolset, allows_many=body.parallel_tool_calls)
    return tools, Generation.of_chat(
        messages,
        model=body.model,
        sampling=Sampling(n=1, **sampling),
        stream=body.stream,
        logprobs=(body.top_logprobs or 0) if is_scored else None,
        tools=toolset,
        format=_format(settings.format),
        thinking=Thinking(settings.effort, param="reasoning.effort"),
        params=PARAMS,
    )


def _format(given: Json | None) -> ReplyFormat:
    param = "text.format"
    match given:
        case None:
            return ReplyFormat(param=param)
        case {"type": "json_schema", "json_schema": dict(inner)}:  # As a chat has it.
            given = {**inner, "type": "json_schema"}
    own = read_object(Format, given, param)
    kind = "json_schema" if own.type == "json_object" and own.schema_ is not None else own.type
    labels = own.model_dump(include={"name", "description", "strict"}, exclude_unset=True)
    return ReplyFormat(kind, own.schema_, labels, param=param, schema_param=f"{param}.schema")

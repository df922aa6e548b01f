"""The body of `/v1/responses`, and the chat that it means."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, Field
from pydantic.json_schema import SkipJsonSchema

from gateway import Hint, RequestObject, omit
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
# A chat's fields that have another name here, or whose results a response has no place for.
REFUSED = (
    "max_tokens",
    "echo",
    "functions",
    "function_call",
    "prompt_logprobs",
    "return_token_ids",
)
SPELLINGS = {
    "messages.*": "input",
    "tool_choice.function": "tool_choice",
    "tool_choice.allowed_tools": "tool_choice",
    "response_format.json_schema": "text.format",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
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
    temperature: float | None = None
    top_p: float | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = Field(None, description="It limits only hosted tools.")
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field([], description="`message.output_text.logprobs` adds logprobs.")
    top_logprobs: int | None = None
    metadata: dict[str, str] = {}
    client_metadata: Json = Field({}, description="It has no effect.")
    stream: bool = False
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


def as_chat(body: ResponseRequest, earlier: list[Json], own: list[Json]) -> tuple[Toolbox, Json]:
    for name, (idle, advice) in NOT_OFFERED.items():
        if name in body.model_fields_set and getattr(body, name) not in idle:
            raise refusal(name, advice, code="unsupported_parameter")
    shared = {"model", "temperature", "top_p", "parallel_tool_calls", "top_logprobs", "stream"}
    given = body.model_fields_set
    is_scored = body.top_logprobs or LOGPROBS in body.include
    omit(*(each for each in body.include if each not in (LOGPROBS, PACKED_REASONING)))
    settings = Configuration(body.tools, body.text.format, body.reasoning.effort)
    for path, item in with_paths(earlier, own):
        settings.apply(item, path)
    tools = Toolbox(settings.tools)
    return tools, {
        **dict.fromkeys(REFUSED),
        **body.model_dump(include=shared & given),
        "messages": read_input(body.instructions, earlier, own),
        "max_completion_tokens": body.max_output_tokens,
        "tools": tools.functions or None,
        "tool_choice": tools.choice(body.tool_choice) if "tool_choice" in given else None,
        "response_format": _format(settings.format),
        "reasoning_effort": settings.effort,
        "logprobs": True if is_scored else None,
        "n": 1,
        "prompt_cache_options": {"prewarm": body.only_prewarms},
    }


def _format(format: Json | None) -> Json | None:
    match format:
        case {"type": "json_schema", "json_schema": dict()}:  # As a chat has it.
            return format
        case {"type": "json_schema", **rest}:
            return {"type": "json_schema", "json_schema": rest}
    return format

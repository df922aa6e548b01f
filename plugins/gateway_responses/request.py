"""The body of `/v1/responses`, and the chat that it means."""

import re
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, Field

from gateway import GatewayError, RequestError
from gateway_responses.items import Json, read_input, refusal

ErrorT = TypeVar("ErrorT", bound=GatewayError)
# All but the first are about things that no response here has.
Included: TypeAlias = Literal[
    "message.output_text.logprobs",
    "reasoning.encrypted_content",
    "message.input_image.image_url",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "web_search_call.action.sources",
    "web_search_call.results",
]

MOST_ITEMS = 2**14
RESEND = "this server stores nothing. Send the earlier items, and the reply's `output`, in `input`"
# Each with the values that ask for nothing, and what to do instead.
NOT_OFFERED: dict[str, tuple[tuple[object, ...], str]] = {
    "previous_response_id": ((), RESEND),
    "conversation": ((), RESEND),
    "prompt": ((), "this server stores no prompts. Send the text as `instructions`"),
    "background": ((False,), "this server stores nothing. Use `stream` for a long reply"),
    "truncation": (("disabled",), "an input is never cut. Leave out old items yourself"),
    "context_management": (([],), "an input is never compacted. Leave out old items yourself"),
    "n": ((1,), "a response has one output. Send several requests"),
}
# How the chat's fields are spelt here.
NAMES = {
    r"messages(\[\d+\][\w.\[\]]*)?": "input",
    r"(tools\[\d+\]|tool_choice)\.function": r"\1",
    r"tool_choice\.allowed_tools": "tool_choice",
    r"response_format(\.json_schema)?": "text.format",
    r"reasoning_effort": "reasoning.effort",
    r"max_completion_tokens": "max_output_tokens",
}


class Text(BaseModel, strict=True, extra="forbid"):
    format: Json | None = None
    verbosity: Literal["medium"] | None = None


class Reasoning(BaseModel, strict=True, extra="forbid"):
    effort: str | None = None
    summary: Literal["auto"] | None = Field(None, description="The whole text is given instead.")
    generate_summary: Literal["auto"] | None = None
    context: Literal["auto"] | None = None


class ResponseRequest(BaseModel, strict=True, extra="allow"):
    """Further fields, such as `seed` and `use_beam_search`, mean what they do in a chat."""

    model: str = "default"
    input: Annotated[list[Json], Field(max_length=MOST_ITEMS)] | str = Field(examples=["Hello!"])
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
    include: list[Included] = Field([], description="`message.output_text.logprobs` adds logprobs.")
    top_logprobs: int | None = None
    metadata: dict[str, str] = {}
    stream: bool = False


def as_chat(body: ResponseRequest) -> Json:
    further = dict(body.model_extra or {})
    for name, (idle, advice) in NOT_OFFERED.items():
        if name in further and further.pop(name) not in idle:
            raise refusal(name, advice, code="unsupported_parameter")
    shared = {"model", "temperature", "top_p", "parallel_tool_calls", "top_logprobs", "stream"}
    given = body.model_fields_set
    chat = body.model_dump(include=shared & given) | {
        "messages": read_input(body.instructions, body.input),
        "max_completion_tokens": body.max_output_tokens,
        "tools": [_tool(tool, f"tools[{at}]") for at, tool in enumerate(body.tools)] or None,
        "tool_choice": _choice(body.tool_choice) if "tool_choice" in given else None,
        "response_format": _format(body.text.format),
        "reasoning_effort": body.reasoning.effort,
        "logprobs": bool(body.top_logprobs)
        or "message.output_text.logprobs" in body.include
        or None,
        "n": 1,
    }
    for name in further.keys() & {*chat, "max_tokens", "echo"}:
        own = "max_output_tokens" if name == "max_tokens" else _renamed(name)
        hint = f" Use '{own}'." if own != name else ""
        raise RequestError(f"Unknown field '{name}'.{hint}", param=name, code="unknown_parameter")
    return chat | further


def reword(error: ErrorT) -> ErrorT:
    """An error about the chat, in this route's terms."""
    if error.param and error.code != "unknown_parameter":
        own = _renamed(error.param)
        error.args, error.param = (str(error).replace(error.param, own, 1),), own
    return error


def _renamed(param: str) -> str:
    for theirs, ours in NAMES.items():
        param = re.sub(f"^{theirs}", ours, param)
    return param


def _tool(tool: Any, path: str) -> Json:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        problem = "this server runs no tools itself. Offer one of the type 'function', and run it"
        raise refusal(f"{path}.type", problem, code="unsupported_parameter")
    # The first describes the result, which is the client's to make.
    idle = {"type", "output_schema", *([] if tool.get("defer_loading") else ["defer_loading"])}
    return {"type": "function", "function": {key: tool[key] for key in tool if key not in idle}}


def _choice(choice: str | Json) -> str | Json:
    match choice:
        case {"type": "allowed_tools", "tools": list(tools), **rest}:
            allowed = [_tool(each, f"tool_choice.tools[{at}]") for at, each in enumerate(tools)]
            return {"type": "allowed_tools", "allowed_tools": {**rest, "tools": allowed}}
    return choice if isinstance(choice, str) else _tool(choice, "tool_choice")


def _format(format: Json | None) -> Json | None:
    match format:
        case {"type": "json_schema", **rest}:
            return {"type": "json_schema", "json_schema": rest}
    return format

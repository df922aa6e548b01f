"""The body of `/v1/messages`, and the generation that it means."""

import json
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from gateway import (
    Generation,
    Hint,
    ReplyFormat,
    RequestError,
    RequestObject,
    Sampling,
    Thinking,
    Tool,
    Toolset,
    omit,
    read_object,
)
from gateway_anthropic.blocks import Cacheable, Content, Json
from gateway_anthropic.messages import HistoryReader, Turn, refusal, tool_changes

MOST_TOOLS = 2048
PARAMS = {"continue_final_message": "messages", "stop": "stop_sequences"}


class CustomTool(Cacheable):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json
    input_examples: list[Json] = []
    strict: bool = False
    defer_loading: bool = Field(False, description="It is shown in the result that loads it.")
    eager_input_streaming: bool = Field(False, description="Input always streams as it is made.")
    allowed_callers: list[str] = ["direct"]

    @field_validator("allowed_callers")
    @classmethod
    def _is_direct(cls, callers: list[str]) -> list[str]:
        if "direct" not in callers:
            raise ValueError("no code runs here, so the model must call it 'direct'")
        return callers

    def definition(self) -> Json:
        examples = (f"Example: {json.dumps(it, ensure_ascii=False)}" for it in self.input_examples)
        return {
            "name": self.name,
            "description": "\n".join([self.description, *examples]),
            "parameters": self.input_schema,
        }

    def as_tool(self, path: str, *, is_deferred: bool) -> Tool:
        name, description, schema = self.definition().values()
        return Tool(
            name,
            description,
            schema,
            self.strict,
            is_deferred,
            param=path,
            schema_key="input_schema",
        )


class BuiltInTool(RequestObject):
    """Anthropic runs it, or its models know it without a schema."""

    model_config = ConfigDict(extra="allow")

    type: str
    name: str = ""


def _kind_of(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return "<custom>" if kind in (None, "custom") else "<built in>"


AnyTool = Annotated[CustomTool, Tag("<custom>")] | Annotated[BuiltInTool, Tag("<built in>")]


class ToolChoice(RequestObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the type 'tool' and the key 'name' go together")
        return self


class ThinkingConfig(RequestObject):
    type: Annotated[Literal["enabled", "adaptive", "disabled"], Hint] = "adaptive"
    budget_tokens: int | None = Field(None, ge=1)
    display: Annotated[Literal["summarized", "omitted"], Hint] = "summarized"


class Format(RequestObject):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(RequestObject):
    effort: Annotated[Literal["low", "medium", "high", "xhigh", "max"] | None, Hint] = None
    format: Format | None = None


class CountRequest(BaseModel, strict=True, extra="allow"):
    """Further fields, such as `temperature` and `seed`, mean what they do in a chat."""

    # A chat's fields that have another name here, or no meaning.
    refused: ClassVar[tuple[str, ...]] = (
        "prompt",
        "max_completion_tokens",
        "stream_options",
        "continue_final_message",
    )

    model: str = "default"
    messages: list[Turn] = Field(min_length=1, examples=[[{"role": "user", "content": "Hi"}]])
    system: Content = []
    tools: list[Annotated[AnyTool, Discriminator(_kind_of)]] = Field([], max_length=MOST_TOOLS)
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    cache_control: Json | None = Field(None, description="Every prefix is cached, marked or not.")
    context_management: Json | None = Field(None, description="A conversation is never edited.")
    output_format: Format | None = Field(None, description="As `output_config.format`.")
    thread: SkipJsonSchema[Any] = None
    compaction: SkipJsonSchema[Any] = None
    resumption: SkipJsonSchema[Json | None] = None

    def generation(self) -> Generation:
        self._refuse_what_is_not_offered()
        tools = self._tools_in_force()
        reader = HistoryReader({it.name: it.definition() for _, it in tools if it.defer_loading})
        messages = list(reader.read(self.system, self.messages))
        # A search that Anthropic would run cannot load a tool here.
        can_load = not any(tool.type.startswith("tool_search") for tool in self.tools)
        offered = [
            it.as_tool(
                path, is_deferred=it.defer_loading and (can_load or it.name in reader.loaded)
            )
            for path, it in tools
        ]
        last: Json = messages[-1] if messages else {"role": None}
        if continues := last["role"] == "assistant" and "tool_calls" not in last:
            continues = bool(last["content"] or "reasoning_content" in last)
            del messages[len(messages) - (not continues) :]
        if not messages:
            raise RequestError("messages: none of them has any content.", param="messages")
        return Generation.of_chat(
            messages,
            continues=continues,
            model=self.model,
            sampling=Sampling(n=1),
            tools=self._toolset(tuple(offered)),
            format=self._format(),
            thinking=self._thinking(),
            params=PARAMS,
        )

    def omitted(self) -> list[str]:
        tools = [each.name or each.type for each in self.tools if isinstance(each, BuiltInTool)]
        return [*tools, *(it for it in ("context_management", "resumption") if getattr(self, it))]

    def _refuse_what_is_not_offered(self) -> None:
        if self.thread is not None:
            raise refusal("thread", "this server keeps no messages. Send the whole conversation")
        if self.compaction is not None and isinstance(self, MessagesRequest):
            raise refusal("compaction", "this server compacts nothing. Ask the model for a summary")
        if (self.resumption or {}).get("token"):
            raise refusal("resumption", "send the reply so far as the last message instead")

    def _tools_in_force(self) -> list[tuple[str, CustomTool]]:
        """Each with its path, after the conversation's additions and removals."""
        tools = [
            (f"tools[{at}]", it) for at, it in enumerate(self.tools) if isinstance(it, CustomTool)
        ]
        if not (changes := list(tool_changes(self.messages))):
            return tools
        known, withdrawn = {tool.name: (place, tool) for place, tool in tools}, set[str]()
        for path, change in changes:
            match change.tool:
                case {"type": "tool_definition", "definition": dict(given)} if (
                    _kind_of(given) == "<custom>"
                ):
                    place = f"{path}.tool.definition"
                    tool = read_object(CustomTool, given, place)
                case {"type": "tool_reference", "name": str(name)} if name in known:
                    place, tool = known[name]
                case {"type": "tool_reference", "name": name} if all(
                    it.name != name for it in self.tools
                ):
                    raise refusal(f"{path}.tool.name", "there is no such tool")
                case _:  # It is one of Anthropic's own, or an MCP server's.
                    omit(change.type)
                    continue
            known[tool.name] = place, tool.model_copy(update={"defer_loading": False})
            withdrawn.discard(tool.name)
            if change.type == "tool_removal":
                withdrawn.add(tool.name)
        return [tool for name, tool in known.items() if name not in withdrawn]

    def _thinking(self) -> Thinking:
        """Agents ask for thinking whatever the model is, so it is allowed and not demanded."""
        own, effort = self.thinking, self.output_config.effort
        if own and own.type == "disabled":
            return Thinking("none")
        if not (own or effort):
            return Thinking()
        return Thinking(effort or "high", own.budget_tokens if own else None, is_optional=True)

    def _format(self) -> ReplyFormat:
        format = self.output_config.format or self.output_format
        is_older = self.output_format and not self.output_config.format
        param = "output_format" if is_older else "output_config.format"
        if not format:
            return ReplyFormat(param=param)
        return ReplyFormat(
            "json_schema", format.schema_, param=param, schema_param=f"{param}.schema"
        )

    def _toolset(self, offered: tuple[Tool, ...]) -> Toolset:
        if not (choice := self.tool_choice):
            return Toolset(offered)
        built_in = [each.name for each in self.tools if isinstance(each, BuiltInTool)]
        has_no_other = built_in and len(built_in) == len(self.tools)
        if choice.name in built_in or (choice.type == "any" and has_no_other):
            message = "tool_choice: it demands one of Anthropic's own tools, which are not here."
            raise RequestError(message, param="tool_choice", code="unsupported_parameter")
        allows_many = False if choice.disable_parallel_tool_use else None
        if choice.type == "auto" or choice.type == "none":
            return Toolset(offered, choice.type, None, allows_many)
        return Toolset(offered, "required", choice.name, allows_many)


class MessagesRequest(CountRequest):
    refused = (*CountRequest.refused, "stop")

    max_tokens: int = Field(ge=0, examples=[64], description="Capped at the end of the context.")
    stop_sequences: list[Annotated[str, Field(min_length=1)]] | None = None
    stream: bool = False

    def generation(self) -> Generation:
        stop = {} if self.stop_sequences is None else {"stop": self.stop_sequences}
        sampling = Sampling(n=1, max_tokens=self.max_tokens).model_copy(update=stop)
        return replace(super().generation(), sampling=sampling, stream=self.stream)

"""Anthropic's messages, and the chat's messages that they mean."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Literal, Self, TypeAlias

from pydantic import model_validator

from gateway import (
    Attachment,
    Message,
    RequestError,
    RequestObject,
    ToolCall,
    omit,
    plain_part,
    unpack_reasoning,
    unread_note,
)
from gateway_anthropic.blocks import (
    Block,
    Compaction,
    Content,
    Document,
    Json,
    Other,
    Picture,
    SearchResult,
    Text,
    Thinking,
    ToolChange,
    ToolReference,
    ToolResult,
    ToolUse,
)

Part: TypeAlias = Json | Attachment

# Claude Code begins its system prompt with this. It changes, so no prefix would ever be reused.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
ROLES = {"tool_result": "user", "image": "user", "thinking": "assistant", "tool_use": "assistant"}
# What Anthropic's own servers did or ran, besides the blocks whose type ends with "_tool_result".
HOSTED = ("redacted_thinking", "server_tool_use", "mcp_tool_use", "mcp_tool_listing", "fallback")


class Turn(RequestObject):
    role: Literal["user", "assistant", "system"]
    content: Content = []
    clear_at: Literal["never", "next_user_message"] = "never"

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        for block in self.content:
            if (role := ROLES.get(block.type, self.role)) != self.role:
                raise ValueError(f"a {block.type} block belongs in a message of the {role}")
        return self


class HistoryReader:
    def __init__(self, deferred: Mapping[str, Json]) -> None:
        """`deferred` has the definitions of the tools that a result may load, by name."""
        self.loaded: set[str] = set()
        self._deferred = deferred

    def read(self, system: Sequence[Block], turns: Sequence[Turn]) -> Iterator[Message]:
        match system:
            case [Text(text=text) as first, *rest] if BILLING_LINE.match(text):
                first = first.model_copy(update={"text": BILLING_LINE.sub("", text)})
                system = [first, *rest] if first.text else rest
        if content := _content(self._parts(_placed(system, "system"))):
            yield Message("system", content)
        # As at Anthropic, consecutive messages of one role are one turn.
        last = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
        shown = [(at, it) for at, it in enumerate(turns) if it.clear_at == "never" or at >= last]
        for role, run in groupby(shown, lambda it: it[1].role):
            blocks = [
                it for at, turn in run for it in _placed(turn.content, f"messages[{at}].content")
            ]
            yield from (
                [self._assistants(blocks)] if role == "assistant" else self._said(role, blocks)
            )

    def _said(self, role: str, blocks: list[tuple[str, Block]]) -> Iterator[Message]:
        # Agents put the files that a tool has read beside its result, too.
        has_results = any(isinstance(block, ToolResult) for _, block in blocks)
        for is_result, run in groupby(blocks, lambda it: isinstance(it[1], ToolResult)):
            if is_result:
                yield from (
                    self._result(path, it) for path, it in run if isinstance(it, ToolResult)
                )
            elif parts := list(self._parts(run, is_result=has_results)):
                yield Message(role, _content(parts))

    def _result(self, path: str, result: ToolResult) -> Message:
        parts = self._parts(_placed(result.content, f"{path}.content"), is_result=True)
        content = _content(parts, "Error: " * (result.is_error or result.status == "failed"))
        return Message("tool", content, tool_call_id=result.tool_use_id)

    def _assistants(self, blocks: list[tuple[str, Block]]) -> Message:
        own = [block for _, block in blocks]
        thoughts = (
            it.thinking or unpack_reasoning(it.signature) for it in own if isinstance(it, Thinking)
        )
        calls = [ToolCall.of(it.id, it.name, it.input) for it in own if isinstance(it, ToolUse)]
        said = self._parts(it for it in blocks if not isinstance(it[1], Thinking | ToolUse))
        texts = []
        for part in said:
            if isinstance(part, Attachment):
                raise refusal(part.param, "an image or a file belongs in a message of the user")
            texts.append(part["text"])
        text = "\n".join(texts)
        return Message(
            "assistant", text, reasoning="\n".join(filter(None, thoughts)), tool_calls=calls
        )

    def _parts(
        self, blocks: Iterable[tuple[str, Block]], *, is_result: bool = False
    ) -> Iterator[Part]:
        for path, block in blocks:
            match block:
                case Text():
                    yield _text(block.text) | {"cache_control": block.cache_control}
                case Picture(source=source) if source.type != "file":
                    yield replace(block.as_image(path), is_result=is_result)
                case SearchResult():
                    yield _text(f"{block.title}\n{block.source}")
                    yield from self._parts(
                        _placed(block.content, f"{path}.content"), is_result=is_result
                    )
                case Document(source=source) if source.type in ("text", "content"):
                    yield from map(_text, filter(None, (block.title, block.context, source.data)))
                    inner = _placed(source.content, f"{path}.source.content")
                    yield from self._parts(inner, is_result=is_result)
                case ToolReference():
                    yield _text(self._load(block.tool_name))
                case Compaction():
                    yield from map(_text, filter(None, [block.content]))
                case ToolChange():
                    pass  # The request's tools have been changed to match.
                case Other() | Picture() | Document() if (
                    part := plain_part(block.model_dump(exclude_defaults=True), path)
                ) is not None:
                    if isinstance(block, Document):
                        yield from map(_text, filter(None, (block.title, block.context)))
                    yield (
                        _text(part) if isinstance(part, str) else replace(part, is_result=is_result)
                    )
                case _ if is_result:
                    yield _text(unread_note(block.type))
                case _ if block.type in HOSTED or block.type.endswith("_tool_result"):
                    omit(block.type)
                case _:
                    problem = f"no model here reads such a {block.type[:64]} block. Send its text"
                    raise refusal(path, problem)

    def _load(self, name: str) -> str:
        """Its definition stands in the result, so that the cached prefix stays."""
        self.loaded.add(name)
        definition = self._deferred.get(name)
        shown = f": {json.dumps(definition, ensure_ascii=False)}" if definition else "."
        return f"The tool {name} can now be called{shown}"


def tool_changes(turns: Sequence[Turn]) -> Iterator[tuple[str, ToolChange]]:
    for at, turn in enumerate(turns):
        for path, block in _placed(turn.content, f"messages[{at}].content"):
            own = block.tool_changes if isinstance(block, Compaction) else [block]
            yield from ((path, each) for each in own if isinstance(each, ToolChange))


def _placed(blocks: Sequence[Block], path: str) -> list[tuple[str, Block]]:
    return [(f"{path}[{at}]", block) for at, block in enumerate(blocks)]


def refusal(path: str, problem: str) -> RequestError:
    return RequestError(f"{path}: {problem}.", param=path, code="unsupported_parameter")


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _content(given: Iterable[Part], opening: str = "") -> str | list[Part]:
    parts = list(given)
    texts = [part for part in parts if isinstance(part, dict)]
    is_marked = not opening and any(part.get("cache_control") for part in texts)
    if len(texts) == len(parts) and not is_marked:
        return opening + "\n".join(part["text"] for part in texts)
    return [_text(opening), *parts] if opening else parts

"""OpenAI's first form of tools: `functions`, and a reply with one `function_call`."""

from collections.abc import AsyncGenerator, AsyncIterator, Set
from dataclasses import replace
from typing import Any

from gateway import Delta, Event, RequestError

ALIASES = {"functions": "tools[*].function", "function_call": "tool_choice.function"}


def as_tools(given: dict[str, Any], aliases: Set[str]) -> dict[str, Any]:
    if "function_call" in aliases and isinstance(choice := given["tool_choice"], dict):
        given |= {"tool_choice": {"type": "function", "function": choice}}
    if "functions" in aliases and isinstance(functions := given["tools"], list):
        if given.get("parallel_tool_calls"):
            message = "parallel_tool_calls: with `functions`, a reply has one call."
            raise RequestError(message, param="parallel_tool_calls")
        tools = [{"type": "function", "function": each} for each in functions]
        given |= {"tools": tools, "parallel_tool_calls": False}
    return given


async def report_function_call(events: AsyncIterator[Event]) -> AsyncGenerator[Event, None]:
    async for event in events:
        if isinstance(event, Delta):
            for call in (call for call in event.tool_calls if call.index == 0):
                event = event.adding({"delta": {"function_call": call.as_openai()["function"]}})
            reason = "function_call" if event.finish_reason == "tool_calls" else event.finish_reason
            event = replace(event, tool_calls=(), finish_reason=reason)
        yield event

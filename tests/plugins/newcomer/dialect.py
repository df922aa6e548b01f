"""`POST /talk`: turns go in, and thinking, text and whole calls come out."""

import json
from contextlib import suppress
from typing import Any, Literal

from pydantic import ConfigDict

from gateway import Delta, Endpoint, Message, RequestObject, ToolCall, hookimpl

ROLES = {"rules": "system", "human": "user", "bot": "assistant", "tool": "tool"}
SPELLINGS = {
    "messages.*": "turns",
    "tools[*].function": "tools[*]",
    "tools[*].function.parameters": "tools[*].takes",
    "max_tokens": "limit",
    "stream": "live",
}


class Call(RequestObject):
    ref: str
    tool: str
    arguments: dict[str, Any]


class Turn(RequestObject):
    speaker: Literal["rules", "human", "bot", "tool"]
    text: str = ""
    thinking: str | None = None
    calls: list[Call] = []
    result_of: str | None = None


class Tool(RequestObject):
    name: str
    about: str = ""
    takes: dict[str, Any] = {"type": "object"}


class Talk(RequestObject):
    model_config = ConfigDict(extra="allow")  # So that every decoding field works here too.

    turns: list[Turn]
    tools: list[Tool] = []
    limit: int | None = None
    live: bool = False


def message(turn):
    calls = [ToolCall.of(call.ref, call.tool, call.arguments) for call in turn.calls]
    past = {"reasoning": turn.thinking, "tool_calls": calls, "tool_call_id": turn.result_of}
    return Message(ROLES[turn.speaker], turn.text, **past)


def ending(whole):
    calls = []
    for call in whole.tool_calls:
        with suppress(json.JSONDecodeError):  # A call that the limit cut short is not whole.
            calls += [{"ref": call.id, "tool": call.name, "arguments": json.loads(call.arguments)}]
    return {"calls": calls, "ended": whole.finish_reason}


async def talk(exchange):
    body = exchange.body
    specs = [{"name": t.name, "description": t.about, "parameters": t.takes} for t in body.tools]
    tools = [{"type": "function", "function": spec} for spec in specs]
    chat = {"messages": [message(turn) for turn in body.turns], "tools": tools or None}
    chat |= {"max_tokens": body.limit, "stream": body.live, "n": 1}
    with exchange.naming(SPELLINGS):
        generation = exchange.read_translation(chat)
        async with exchange.generate(generation) as [reply]:
            deltas = (event async for event in reply.events if isinstance(event, Delta))
            if not body.live:
                [whole] = Delta.join([delta async for delta in deltas])
                words = {"thinking": whole.reasoning, "text": whole.text}
                return await exchange.send(words | ending(whole))
            async with exchange.stream("ndjson") as send:
                seen = []
                async for delta in deltas:
                    seen.append(delta)
                    if delta.reasoning or delta.text:
                        await send({"thinking": delta.reasoning, "text": delta.text})
                await send(ending(*Delta.join(seen)))


def complaint(error):
    return {"trouble": {"why": str(error), "where": error.param, "kind": error.code}}


@hookimpl
def gateway_endpoints():
    return [Endpoint("/talk", Talk, talk, error_body=complaint)]

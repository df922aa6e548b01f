"""A chat's deltas as Anthropic's events. A whole message is the events, joined."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress

from pydantic_core import from_json

from gateway import Delta, GatewayError, Reply, Usage, pack_reasoning
from gateway_anthropic.blocks import Json
from gateway_anthropic.request import MessagesRequest

STOP_REASONS = {
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
    "repetition": "max_tokens",
}
# For each type of block: the type of its deltas, and their key.
DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessageWriter:
    def __init__(self, body: MessagesRequest, reply: Reply) -> None:
        self._reply = reply
        self._stops = body.stop_sequences or []
        self._shows_thinking = not body.thinking or body.thinking.display != "omitted"
        self._types: list[str] = []  # Of the blocks so far.
        self._hidden: list[str] = []  # The thinking of the open block, if it is not shown.
        self._calls: dict[int, int] = {}  # From a call's index to its block's.

    async def events(self) -> AsyncIterator[Json]:
        last, usage = None, Usage()
        async for event in self._reply.events:
            if isinstance(event, Usage):
                usage = event
            elif isinstance(event, Delta):
                if not last:
                    yield self._start(event.prompt_tokens)
                for each in self._grow(last := event):
                    yield each
        if not last:
            raise GatewayError("The model gave no reply.")
        for each in self._close():
            yield each
        stop = last.stop_string if last.stop_string in self._stops else None
        reason = STOP_REASONS.get(last.finish_reason or "", "stop_sequence" if stop else "end_turn")
        if self._calls and reason == "end_turn":  # OpenAI says `stop` after a call that was forced.
            reason = "tool_use"
        if last.finish_reason == "length" and self._filled_the_context(usage):
            reason = "model_context_window_exceeded"
        ending = {
            "stop_reason": reason,
            "stop_sequence": stop,
            "stop_details": None,
            "container": None,
        }
        yield {"type": "message_delta", "delta": ending, "usage": _usage(usage)}
        yield {"type": "message_stop"}

    async def whole(self) -> Json:
        message: Json = {}
        pieces = defaultdict[int, list[str]](list)
        async for event in self.events():
            match event["type"]:
                case "message_start":
                    message = event["message"]
                case "content_block_start":
                    message["content"].append(event["content_block"])
                case "content_block_delta" if "signature" in event["delta"]:
                    message["content"][event["index"]]["signature"] = event["delta"]["signature"]
                case "content_block_delta":
                    key = DELTAS[self._types[event["index"]]][1]
                    pieces[event["index"]].append(event["delta"][key])
                case "message_delta":
                    message |= {**event["delta"], "usage": message["usage"] | event["usage"]}
        for at, block in enumerate(message["content"]):
            if block["type"] != "tool_use":
                block[block["type"]] = "".join(pieces[at])
                continue
            with suppress(ValueError):  # A call that was cut short has what is complete of it.
                if isinstance(input := from_json("".join(pieces[at]), allow_partial=True), dict):
                    block["input"] = input
        return message

    def _filled_the_context(self, usage: Usage) -> bool:
        context = self._reply.model.context_length
        is_short = usage.completion_tokens < (self._reply.generation.sampling.max_tokens or 0)
        return bool(
            context and is_short and usage.prompt_tokens + usage.completion_tokens >= context
        )

    def _start(self, prompt_tokens: int) -> Json:
        message: Json = {
            "id": f"msg_{self._reply.generation.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._reply.model_name,
            "content": [],
            **dict.fromkeys(
                ("stop_reason", "stop_sequence", "stop_details", "container", "diagnostics")
            ),
            "usage": _usage(Usage(prompt_tokens))
            | dict.fromkeys(("cache_creation", "inference_geo", "speed"))
            | {"service_tier": "standard"},
        }
        return {"type": "message_start", "message": message}

    def _grow(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            if self._types[-1:] != ["thinking"]:
                yield from self._open("thinking", thinking="", signature="")
            if self._shows_thinking:
                yield self._more(len(self._types) - 1, delta.reasoning)
            else:
                self._hidden.append(delta.reasoning)
        if text := delta.text or delta.refusal:
            if self._types[-1:] != ["text"]:
                yield from self._open("text", text="", citations=None)
            yield self._more(len(self._types) - 1, text)
        for call in delta.tool_calls:
            if call.index not in self._calls:
                self._calls[call.index] = len(self._types)
                yield from self._open(
                    "tool_use",
                    id=call.id,
                    name=call.name,
                    input={},
                    caller={"type": "direct"},
                    toolset_name=None,
                )
            if call.arguments:
                yield self._more(self._calls[call.index], call.arguments)

    def _open(self, type: str, **empty: object) -> Iterator[Json]:
        yield from self._close()
        self._types.append(type)
        block = {"type": type, **empty}
        yield {"type": "content_block_start", "index": len(self._types) - 1, "content_block": block}

    def _more(self, index: int, text: str) -> Json:
        type, key = DELTAS[self._types[index]]
        return {"type": "content_block_delta", "index": index, "delta": {"type": type, key: text}}

    def _close(self) -> Iterator[Json]:
        if self._types[-1:] == ["thinking"]:
            # Clients send back only a block that is signed. A hidden one's text comes back in that.
            delta = {"type": "signature_delta", "signature": pack_reasoning("".join(self._hidden))}
            self._hidden.clear()
            yield {"type": "content_block_delta", "index": len(self._types) - 1, "delta": delta}
        if self._types:
            yield {"type": "content_block_stop", "index": len(self._types) - 1}


def _usage(usage: Usage) -> Json:
    """Anthropic's `input_tokens` leaves out those that were cached."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        "server_tool_use": None,
    }

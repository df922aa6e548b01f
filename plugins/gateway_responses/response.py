"""Builds a response from a chat's deltas, and tells of each step. A whole reply is the result."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import chain, count
from typing import Any

from pydantic_core import from_json

from gateway import (
    ContextError,
    Delta,
    GatewayError,
    Generation,
    Reply,
    Token,
    Usage,
    pack_reasoning,
)
from gateway_responses.items import CUSTOM_KEY, Json, new_id
from gateway_responses.request import PACKED_REASONING, ResponseRequest
from gateway_responses.tools import Toolbox

SAMPLING = {"temperature", "top_p"}
INCOMPLETE = {
    "length": "max_output_tokens",
    "content_filter": "content_filter",
    "repetition": "max_output_tokens",
}
# OpenAI's response has these too.
ABSENT = (
    *("access_programs", "completed_at", "conversation", "image", "input_transformations"),
    *("moderation", "prompt", "prompt_cache_diagnostics", "prompt_cache_options", "tool_usage"),
    *("prompt_cache_retention", "usage"),
)
LABELS = ("user", "safety_identifier", "prompt_cache_key")
# For each kind of item: the name of its text in the events.
TEXTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


class ResponseWriter:
    def __init__(
        self,
        body: ResponseRequest,
        tools: Toolbox,
        generation: Generation,
        keep: Callable[[Json], Awaitable[bool]] | None,
    ) -> None:
        """`keep` stores the finished response, and says whether it could."""
        self._tools, self._keep = tools, keep
        self._packs_reasoning = PACKED_REASONING in body.include
        self._only_prewarms = body.only_prewarms
        self._alternatives = generation.logprobs
        self._output: list[Json] = []
        self._calls: dict[int, int] = {}  # From a call's index to its place in the output.
        self._custom: dict[str, CustomInput] = {}  # By the id of an item.
        self._numbers = count()
        echoed = {"instructions", "max_output_tokens", "tool_choice", "parallel_tool_calls"}
        self.response: Json = {
            "id": f"resp_{generation.request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": generation.model,
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            **body.model_dump(include={*echoed, "metadata", "top_logprobs"}),
            **generation.sampling.model_dump(include=SAMPLING),
            "tools": list(map(_echoed, body.tools)),
            "text": {"format": _flat(body.text.format or {"type": "text"}), "verbosity": None},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "previous_response_id": body.previous_response_id,
            "truncation": "disabled",
            "store": body.store,
            "background": False,
            "service_tier": "default",
            "max_tool_calls": body.max_tool_calls,
            **dict.fromkeys(ABSENT),
            **{name: _text_or_none((body.model_extra or {}).get(name)) for name in LABELS},
        }

    def created(self) -> Json:
        return self._event("created", response=self.response)

    def in_progress(self) -> Json:
        return self._event(
            "in_progress", response=self.response | {"status": "in_progress", "output": []}
        )

    async def events(self, reply: Reply) -> AsyncIterator[Json]:
        self.response["model"] = reply.model_name
        self.response["service_tier"] = "flex" if reply.generation.is_flex else "default"
        self.response |= reply.generation.sampling.model_dump(include=SAMPLING)
        yield self.created()
        yield self.in_progress()
        reason = None
        async for event in reply.events:
            if isinstance(event, Delta) and not self._only_prewarms:
                reason = INCOMPLETE.get(event.finish_reason or "")
                for each in self._grow(event):
                    yield each
            elif isinstance(event, Usage):
                self.response["usage"] = _usage(event)
        status = "incomplete" if reason else "completed"
        needs_message = not (self._output or self._only_prewarms)
        for each in chain(self._open("message") if needs_message else (), self._close(status)):
            yield each
        self.response["status"] = status
        self.response["incomplete_details"] = {"reason": reason} if reason else None
        self.response["completed_at"] = None if reason else int(time.time())
        if self._keep:
            self.response["store"] = await self._keep(self.response)
        yield self._event(status, response=self.response)

    def failure(self, error: GatewayError) -> Iterator[Json]:
        details = {"code": error.code, "message": str(error), "param": error.param}
        # The SDK raises only for an event with the key `error`.
        yield {"type": "error", **details, "error": details, "sequence_number": next(self._numbers)}
        usual = "invalid_prompt" if error.status == 400 else "server_error"
        code = error.code if isinstance(error, ContextError) else usual
        self.response |= {"store": False, "completed_at": None}
        self.response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield self._event("failed", response=self.response)

    def _grow(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning)
        if text := delta.text or delta.refusal:
            shown = (it for it in delta.tokens if it.visible and self._alternatives is not None)
            scores = [
                _score(token) | {"top_logprobs": list(map(_score, token.top[: self._alternatives]))}
                for token in shown
            ]
            yield from self._write("message", text, logprobs=scores)
        for call in delta.tool_calls:
            if call.index not in self._calls:
                yield from self._open_call(call.id, call.name)
                self._calls[call.index] = len(self._output) - 1
            if call.arguments:
                yield from self._write_call(self._calls[call.index], call.arguments)

    def _open_call(self, id: str, function: str) -> Iterator[Json]:
        target = self._tools.target(function)
        call = {"call_id": id, "name": target.name}
        call |= {"namespace": target.namespace} if target.namespace else {}
        if target.is_custom:
            yield from self._open("custom_tool_call", **call, input="")
            self._custom[self._output[-1]["id"]] = CustomInput()
        else:
            yield from self._open("function_call", **call, arguments="")

    def _write_call(self, at: int, arguments: str, *, is_last: bool = False) -> Iterator[Json]:
        item, key, more = self._output[at], "arguments", arguments
        if custom := self._custom.get(item["id"]):
            key, more = "input", custom.add(arguments, is_last=is_last)
        if more:
            item[key] += more
            yield self._about(at, f"{TEXTS[item['type']]}.delta", delta=more)

    def _write(self, kind: str, text: str, **scores: list[Json]) -> Iterator[Json]:
        if not self._output or self._output[-1]["type"] != kind:
            yield from self._open(kind)
        [part] = self._output[-1]["content"]
        part["text"] += text
        for key, entries in scores.items():
            part[key] += entries
        yield self._about(-1, f"{TEXTS[kind]}.delta", delta=text, **scores)

    def _open(self, kind: str, **call: str) -> Iterator[Json]:
        yield from self._close("completed")
        item: Json = {"id": new_id(kind), "type": kind}
        own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        item |= {"status": "in_progress", **(call if call else own | {"content": []})}
        self._output.append(item)
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=item)
        if not call:
            lists: Json = {"annotations": [], "logprobs": []} if kind == "message" else {}
            item["content"].append(part := {"type": TEXTS[kind], "text": "", **lists})
            yield self._about(-1, "content_part.added", part=part)

    def _close(self, status: str) -> Iterator[Json]:
        for item in self._output[-1:]:
            item["status"], done = status, f"{TEXTS[item['type']]}.done"
            if item["type"] == "function_call":
                yield self._about(-1, done, name=item["name"], arguments=item["arguments"])
            elif item["type"] == "custom_tool_call":
                yield from self._write_call(-1, "", is_last=True)
                yield self._about(-1, done, input=item["input"])
            else:
                [part] = item["content"]
                if item["type"] == "reasoning" and self._packs_reasoning:
                    item["encrypted_content"] = pack_reasoning(part["text"])
                yield self._about(
                    -1, done, **{key: part[key] for key in part.keys() & {"text", "logprobs"}}
                )
                yield self._about(-1, "content_part.done", part=part)
            yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _about(self, at: int, kind: str, /, **details: Any) -> Json:
        item = self._output[at]
        place = {"item_id": item["id"], "output_index": at % len(self._output)}
        within = {"content_index": 0} if "content" in item else {}
        return self._event(kind, **place, **within, **details)

    def _event(self, kind: str, /, **details: Any) -> Json:
        """It must be sent before the next is asked for, since it shares the growing items."""
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **details}


class CustomInput:
    """Reads a custom tool's text out of its function's arguments, as they come."""

    def __init__(self) -> None:
        self._arguments = ""
        self._parsed = self._given = 0

    def add(self, arguments: str, *, is_last: bool) -> str:
        self._arguments += arguments
        # Each reading starts again, so they grow rarer as the text grows.
        if is_last or len(self._arguments) > self._parsed * 1.02:
            self._parsed = len(self._arguments)
            with suppress(ValueError):
                match from_json(self._arguments, allow_partial="trailing-strings"):
                    case dict(read) if isinstance(text := read.get(CUSTOM_KEY), str):
                        start, self._given = self._given, max(self._given, len(text))
                        return text[start:]
        # A remote model may not keep to the schema, and its words must not be lost.
        is_lost = is_last and CUSTOM_KEY not in self._arguments and self._arguments.endswith("}")
        return self._arguments if is_lost else ""


def _flat(format: Json) -> Json:
    """A client may have nested its schema, as in a chat."""
    nested = format.get("json_schema")
    return {"type": format["type"], **nested} if isinstance(nested, dict) else format


def _text_or_none(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _echoed(tool: Json) -> Json:
    if tool["type"] != "function":
        return tool
    return {**dict.fromkeys(("description", "parameters", "strict")), **tool}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _score(token: Token) -> Json:
    text = token.bytes.decode(errors="backslashreplace")
    return {"token": text, "logprob": token.logprob, "bytes": list(token.bytes)}

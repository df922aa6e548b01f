"""Builds a response from a chat's deltas, and tells of each step. A whole reply is the result."""

import secrets
import time
from collections.abc import AsyncIterator, Iterator
from itertools import chain, count
from typing import Any

from gateway import Delta, Event, GatewayError, Generation, Usage
from gateway_responses.items import Json
from gateway_responses.request import ResponseRequest

INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# For each kind of item: the start of its id, and the name of its text in the events.
KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}


class ResponseWriter:
    def __init__(self, body: ResponseRequest, generation: Generation, model: str) -> None:
        self._output: list[Json] = []
        self._calls: dict[int, int] = {}  # From a call's index to its place in the output.
        self._numbers = count()
        echoed = {"instructions", "max_output_tokens", "tool_choice", "parallel_tool_calls"}
        self.response: Json = {
            "id": f"resp_{generation.request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": model,
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            **body.model_dump(include={*echoed, "metadata", "top_logprobs"}),
            **generation.sampling.model_dump(include={"temperature", "top_p"}),
            "tools": [{"parameters": None, "strict": None, **tool} for tool in body.tools],
            "text": {"format": body.text.format or {"type": "text"}},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "previous_response_id": None,
            "truncation": "disabled",
            "store": False,
        }

    async def events(self, events: AsyncIterator[Event]) -> AsyncIterator[Json]:
        yield self._event("created", response=self.response)
        yield self._event("in_progress", response=self.response)
        reason = None
        async for event in events:
            if isinstance(event, Delta):
                reason = INCOMPLETE.get(event.finish_reason or "")
                for each in self._grow(event):
                    yield each
            elif isinstance(event, Usage):
                self.response["usage"] = _usage(event)
        status = "incomplete" if reason else "completed"
        for each in chain(() if self._output else self._open("message"), self._close(status)):
            yield each
        self.response["status"] = status
        self.response["incomplete_details"] = {"reason": reason} if reason else None
        self.response["completed_at"] = None if reason else int(time.time())
        yield self._event(status, response=self.response)

    def failure(self, error: GatewayError) -> Iterator[Json]:
        details = {"code": error.code, "message": str(error), "param": error.param}
        # The SDK raises only for an event with the key `error`.
        yield {"type": "error", **details, "error": details, "sequence_number": next(self._numbers)}
        code = "invalid_prompt" if error.status == 400 else "server_error"
        self.response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield self._event("failed", response=self.response)

    def _grow(self, delta: Delta) -> Iterator[Json]:
        more = delta.extra.get("delta", {})
        if thought := more.get("reasoning_content"):
            yield from self._write("reasoning", thought)
        if text := delta.text or more.get("refusal"):
            scores = (delta.extra.get("logprobs") or {}).get("content") or []
            yield from self._write("message", text, logprobs=scores)
        for call in more.get("tool_calls", ()):
            function = call.get("function", {})
            if call["index"] not in self._calls:
                name, id = function.get("name", ""), call.get("id", "")
                yield from self._open("function_call", call_id=id, name=name, arguments="")
                self._calls[call["index"]] = len(self._output) - 1
            if arguments := function.get("arguments"):
                at = self._calls[call["index"]]
                self._output[at]["arguments"] += arguments
                yield self._about(at, "function_call_arguments.delta", delta=arguments)

    def _write(self, kind: str, text: str, **scores: list[Json]) -> Iterator[Json]:
        if not self._output or self._output[-1]["type"] != kind:
            yield from self._open(kind)
        [part] = self._output[-1]["content"]
        part["text"] += text
        for key, entries in scores.items():
            part[key] += entries
        yield self._about(-1, f"{KINDS[kind][1]}.delta", delta=text, **scores)

    def _open(self, kind: str, **call: str) -> Iterator[Json]:
        yield from self._close("completed")
        prefix, text_name = KINDS[kind]
        item: Json = {"id": f"{prefix}_{secrets.token_hex(16)}", "type": kind}
        own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        item |= {"status": "in_progress", **(call if call else own | {"content": []})}
        self._output.append(item)
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=item)
        if not call:
            lists: Json = {"annotations": [], "logprobs": []} if kind == "message" else {}
            item["content"].append(part := {"type": text_name, "text": "", **lists})
            yield self._about(-1, "content_part.added", part=part)

    def _close(self, status: str) -> Iterator[Json]:
        for item in self._output[-1:]:
            item["status"], done = status, f"{KINDS[item['type']][1]}.done"
            if item["type"] == "function_call":
                yield self._about(-1, done, name=item["name"], arguments=item["arguments"])
            else:
                [part] = item["content"]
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


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }

"""A choice's deltas as Ollama's lines. A whole reply is one line, of the deltas joined."""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from pydantic_core import from_json

from gateway import Delta, Event, Token, Usage
from gateway_ollama.requests import ChatRequest, GenerateRequest, Json

CUT_SHORT = ("length", "repetition")


class ReplyWriter:
    def __init__(self, body: ChatRequest | GenerateRequest, arrived_at: float) -> None:
        self._body = body
        self._arrived_at = self._began_at = arrived_at
        self._usage, self._load_duration = Usage(), 0

    def empty(self, reason: str) -> Json:
        return self._line(Delta()) | {"done": True, "done_reason": reason}

    def note_loaded(self) -> None:
        self._load_duration = nanoseconds_since(self._arrived_at)

    async def whole(self, events: AsyncIterator[Event]) -> Json:
        [whole] = Delta.join([delta async for delta in self._deltas(events)])
        return self._line(whole, list(_calls(whole))) | self._ending(whole)

    async def lines(self, events: AsyncIterator[Event]) -> AsyncIterator[Json]:
        """Ollama sends no part of a call, so calls wait for the end."""
        held = []
        async for delta in self._deltas(events):
            if delta.tool_calls or delta.finish_reason:
                held.append(replace(delta, text="", tokens=()))
            is_scored = self._body.logprobs and any(token.visible for token in delta.tokens)
            if delta.text or delta.reasoning or is_scored:
                yield self._line(delta)
        [rest] = Delta.join(held)
        if calls := list(_calls(rest)):
            yield self._line(Delta(), calls)
        yield self._line(Delta()) | self._ending(rest)

    async def _deltas(self, events: AsyncIterator[Event]) -> AsyncIterator[Delta]:
        async for event in events:
            if isinstance(event, Usage):
                self._usage = event
            elif isinstance(event, Delta):
                if self._began_at == self._arrived_at:
                    self._began_at = time.monotonic()
                yield replace(event, text=event.text + event.refusal) if event.refusal else event

    def _line(self, delta: Delta, calls: list[Json] | None = None) -> Json:
        body = self._body
        said: Json = {"thinking": delta.reasoning} if delta.reasoning else {}
        if isinstance(body, ChatRequest):
            said |= {"tool_calls": calls} if calls else {}
            said = {"message": {"role": "assistant", "content": delta.text, **said}}
        else:
            said["response"] = delta.text
        if body.logprobs and (shown := [token for token in delta.tokens if token.visible]):
            said["logprobs"] = [
                _score(token) | {"top_logprobs": list(map(_score, token.top[: body.top_logprobs]))}
                for token in shown
            ]
        return {"model": body.model, "created_at": datetime.now(UTC), **said, "done": False}

    def _ending(self, last: Delta) -> Json:
        total, decode = map(nanoseconds_since, (self._arrived_at, self._began_at))
        return {
            "done": True,
            "done_reason": "length" if last.finish_reason in CUT_SHORT else "stop",
            "total_duration": total,
            "load_duration": self._load_duration,
            "prompt_eval_count": self._usage.prompt_tokens,
            "prompt_eval_duration": max(total - decode - self._load_duration, 1),
            "eval_count": self._usage.completion_tokens,
            "eval_duration": decode,
        } | ({} if isinstance(self._body, ChatRequest) else {"context": []})


def nanoseconds_since(moment: float) -> int:
    return round((time.monotonic() - moment) * 1e9)


def _calls(whole: Delta) -> Iterator[Json]:
    is_cut = whole.finish_reason in CUT_SHORT
    for call in whole.tool_calls:
        with suppress(ValueError):  # It was cut short, as `done_reason` says.
            arguments = from_json(call.arguments or ("" if is_cut else "{}"))
            own = {"index": call.index, "name": call.name, "arguments": arguments}
            yield {"id": call.id, "function": own}


def _score(token: Token) -> Json:
    text = token.bytes.decode(errors="replace")
    return {"token": text, "logprob": token.logprob, "bytes": list(token.bytes)}

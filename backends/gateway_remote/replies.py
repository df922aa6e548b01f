"""A server's reply as events. One that is cut short or makes no sense is an error."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import httpx

from gateway import Delta, Event, Generation, Prompt, Token, ToolCall, Usage
from gateway_remote import token_events
from gateway_remote.profiles import Profile
from gateway_remote.upstream import Upstream
from gateway_remote.wire import Choice, Chunk, Logprobs, Message, WireCall

DRAIN_SECONDS = 0.25
FINISH_REASONS = (None, "stop", "length", "content_filter", "tool_calls", "function_call")


class ReplyReader:
    def __init__(self, generation: Generation, profile: Profile, upstream: Upstream) -> None:
        self._generation = generation
        self._profile = profile
        self._upstream = upstream
        self._ended: dict[int, bool] = {}  # For each choice that has begun.
        self._calls: dict[int, list[WireCall]] = {}  # For each choice, its calls' first pieces.
        self._unnamed: dict[int, WireCall] = {}  # For each choice, an id that came alone.
        self._has_text = self._has_tokens = self._said_done = False

    async def events(self, response: httpx.Response) -> AsyncGenerator[Event, None]:
        usage = Usage()
        if self._generation.report_prompt and token_events.FIELD not in self._profile.honours:
            yield Prompt(())
        try:
            async for chunk in self._chunks(response):
                if chunk.error:
                    raise self._error_in(chunk.error)
                for choice in chunk.choices:
                    for event in self._read(choice):
                        yield event
                if chunk.usage:
                    adds_up = self._profile.counts_each_choice
                    usage = chunk.usage.read(usage.completion_tokens if adds_up else 0)
        except ValueError as error:
            raise self._upstream.failure("sent a malformed reply", type(error).__name__) from None
        except httpx.HTTPError as error:
            raise self._upstream.interruption(error) from None
        self._check_whole()
        # The count would tell one key what another has asked.
        is_shared = self._generation.cache_scope and not self._profile.takes_salt
        yield replace(usage, cached_tokens=0) if is_shared else usage

    async def _chunks(self, response: httpx.Response) -> AsyncIterator[Chunk]:
        if "text/event-stream" not in response.headers.get("content-type", ""):
            self._said_done = True
            yield Chunk.model_validate_json(await self._upstream.read(response))
            return
        blocks = response.aiter_bytes()
        async for data in self._upstream.events(blocks):
            if data.strip() == b"[DONE]":
                self._said_done = True
                break
            yield Chunk.model_validate_json(data)
        # To the very end, so that the connection can be used again. The reply is whole either way.
        with suppress(httpx.HTTPError, TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                async for _ in blocks:
                    pass

    def _read(self, choice: Choice) -> Iterator[Event]:
        generation, reason = self._generation, choice.finish_reason or None
        message = choice.delta or choice.message or Message()
        text = choice.text or message.content or ""
        tokens = tuple(each.token() for each in choice.token_events or ())
        if not tokens and choice.logprobs and generation.logprobs is not None:
            tokens = Logprobs.model_validate(choice.logprobs).read()
        extra, refusal = self._extra(choice, message), message.refusal or ""
        reasoning = message.reasoning_content or message.reasoning or ""
        pieces = (self._call(choice.index, each) for each in message.tool_calls or ())
        calls = tuple(filter(None, pieces))
        if choice.prompt_token_events and generation.report_prompt:
            yield Prompt(tuple(each.token() for each in choice.prompt_token_events))
        if not (text or tokens or extra or reason or reasoning or calls or refusal):
            return
        if self._ended.get(choice.index) or not 0 <= choice.index < generation.sampling.n:
            raise ValueError("A choice has ended, or was not asked for.")
        if reason not in FINISH_REASONS:
            raise self._upstream.failure("gave up on the request", reason)
        if reason == "tool_calls" and choice.index not in self._calls:
            reason = "stop"  # vLLM has said so of prose.
        self._ended[choice.index] = reason is not None
        self._has_text |= bool(text)
        self._has_tokens |= bool(tokens)
        stop = self._stop_string(choice, tokens) if reason == "stop" else None
        yield Delta(
            choice.index,
            text,
            tokens,
            reason,
            extra,
            reasoning=reasoning,
            tool_calls=calls,
            refusal=refusal,
            stop_string=stop,
        )

    def _stop_string(self, choice: Choice, tokens: tuple[Token, ...]) -> str | None:
        """vLLM and SGLang name it. A gateway's last tokens spell it."""
        own, spelt = choice.model_extra or {}, b"".join(token.bytes for token in tokens)
        named = own.get("stop_reason") or own.get("matched_stop")
        stops = self._generation.sampling.stop
        return next((it for it in stops if it == named or it.encode() in spelt), None)

    def _extra(self, choice: Choice, message: Message) -> dict[str, Any]:
        """What the server's own features add, such as a beam's score."""
        extra = dict(choice.model_extra or {}) if self._profile.has_plugins else {}
        if said := {key: value for key, value in (message.model_extra or {}).items() if value}:
            extra["delta"] = said
        native = self._generation.native
        if choice.logprobs and "logprobs" in native:
            extra["logprobs"] = choice.logprobs
        return extra

    def _call(self, choice: int, call: WireCall) -> ToolCall | None:
        """Some servers give no index, or 0 to every call. Some repeat the id and the name."""
        if early := self._unnamed.pop(choice, None):
            call.id = call.id or early.id
        begun = self._calls.setdefault(choice, [])
        arguments = call.function.arguments or ""
        for index in reversed(range(len(begun))):
            if _continues(begun[index], call):
                return ToolCall(arguments=arguments, index=index)
        if not (call.function.name or call.function.arguments):  # A call's first delta names it.
            self._unnamed[choice] = call
            return None
        begun.append(call)
        id, name = call.id or f"call_{secrets.token_hex(12)}", call.function.name or ""
        return ToolCall(id, name, arguments, len(begun) - 1)

    def _error_in(self, error: Any) -> Exception:
        if isinstance(error, dict) and error.get("type") == "invalid_request_error":
            return self._upstream.refusal(error)
        return self._upstream.failure("failed in mid-reply", error)

    def _check_whole(self) -> None:
        # Only a search may find fewer choices than were asked for.
        fewer_will_do = self._said_done and self._profile.has_plugins
        least = 1 if fewer_will_do else self._generation.sampling.n
        if len(self._ended) < least or not all(self._ended.values()):
            raise self._upstream.failure("broke off its reply", "a choice is missing or unfinished")
        if self._generation.logprobs is not None and self._has_text and not self._has_tokens:
            raise self._upstream.failure("left out the logprobs", "it may not have them")


def _continues(first: WireCall, piece: WireCall) -> bool:
    if piece.index is None:
        return piece.id == first.id if piece.id else not piece.function.name
    names_another = piece.function.name and piece.id and piece.id != first.id
    return piece.index == first.index and not names_another

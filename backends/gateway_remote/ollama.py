"""Ollama's OpenAI routes cut a long prompt in silence. Its own routes can be told to refuse one."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from gateway_remote.upstream import MissingRouteError, Upstream

T = TypeVar("T", bound=BaseModel)
THINK = {"none": False, "minimal": "low", "xhigh": "max"}


class Counted(BaseModel):
    prompt_eval_count: int


class Embedded(Counted):
    embeddings: list[list[float]]


class Loaded(BaseModel):
    name: str
    context_length: int


class LoadedModels(BaseModel):
    models: list[Loaded]


async def within_context(body: dict[str, Any], upstream: Upstream) -> dict[str, Any]:
    """Refuses a prompt that does not fit, and ends the reply before it would push the prompt out.

    The check prefills the prompt, which the real request then finds in Ollama's cache.
    """
    model, options = body["model"], {"num_predict": 1}
    check = {"model": model, "stream": False, "truncate": False, "options": options}
    if "messages" in body:
        check |= {"messages": list(_messages(body["messages"])), "tools": body.get("tools")}
        if effort := body.get("reasoning_effort"):
            check["think"] = THINK.get(effort, effort)
    else:
        check |= {"prompt": body["prompt"], "suffix": body.get("suffix")}
    counted = await _ask(upstream, "chat" if "messages" in body else "generate", check, Counted)
    if not counted or not (running := await _ask(upstream, "ps", None, LoadedModels)):
        return body
    for loaded in running.models:
        if loaded.name.lower() in (model.lower(), f"{model}:latest".lower()):
            room = max(loaded.context_length - counted.prompt_eval_count, 1)
            return body | {"max_tokens": min(room, body.get("max_tokens") or room)}
    return body


async def embed_whole(body: dict[str, Any], upstream: Upstream) -> Embedded | None:
    whole = {"model": body["model"], "input": body["input"], "truncate": False}
    return await _ask(upstream, "embed", whole, Embedded)


async def _ask(upstream: Upstream, route: str, body: object, kind: type[T]) -> T | None:
    """None where a proxy passes on only `/v1`, or the prompt is empty."""
    with suppress(MissingRouteError, ValidationError):
        async with upstream.call(f"../api/{route}", body) as response:
            return kind.model_validate_json(await upstream.read(response))
    return None


def _messages(messages: list[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """As Ollama itself translates them, so that both requests have the same prompt."""
    names: dict[str | None, str] = {}
    for message in messages:
        role, content, calls = message["role"], message["content"], message.get("tool_calls") or ()
        names |= {call.get("id"): call["function"]["name"] for call in calls}
        *first, last = [{"content": content}] if isinstance(content, str) else map(_part, content)
        yield from ({"role": role, **part} for part in first)
        id = message.get("tool_call_id")
        yield {
            "role": role,
            **last,
            "thinking": message.get("reasoning"),
            "tool_calls": list(map(_call, calls)),
            "tool_call_id": id,
            "tool_name": (message.get("name") or names.get(id)) if role == "tool" else None,
        }


def _part(part: Mapping[str, Any]) -> dict[str, Any]:
    if part["type"] == "text":
        return {"content": part["text"]}
    return {"images": [part["image_url"]["url"].partition(",")[2]]}


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    function = dict(call["function"])
    with suppress(ValueError, TypeError):  # Ollama then refuses it, in its own words.
        function["arguments"] = from_json(function.get("arguments", "{}"))
    return {"id": call.get("id"), "function": function}

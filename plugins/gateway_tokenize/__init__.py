"""`/tokenize` and `/detokenize`, in vLLM's shape."""

import asyncio
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field

from gateway import Chat, Endpoint, Exchange, Generation, Model, RequestError, hookimpl

MOST_TOKENS = 2**18


class TokenizeRequest(BaseModel, strict=True, extra="allow"):
    """Beside `messages`, further fields such as `tools` mean what they do in a chat."""

    model: str = "default"
    prompt: str | None = Field(None, examples=["Hello!"])
    messages: list[Any] | None = None
    add_special_tokens: bool | None = Field(
        None, description="Add the BOS token. On for a prompt, and off for messages."
    )
    return_token_strs: bool = False


class DetokenizeRequest(BaseModel, strict=True):
    model: str = "default"
    tokens: list[int]


class InfoRequest(BaseModel):
    model: str = "default"


@hookimpl
def gateway_endpoints() -> list[Endpoint[Any]]:
    return [
        Endpoint("/tokenize", TokenizeRequest, _tokenize),
        Endpoint("/detokenize", DetokenizeRequest, _detokenize),
        Endpoint("/tokenizer_info", InfoRequest, _describe, method="GET"),
    ]


async def _tokenize(exchange: Exchange[TokenizeRequest]) -> None:
    body = exchange.body
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.", param="prompt")
    further = body.model_extra or {}
    if body.prompt is None:
        asked = exchange.read_chat({"model": body.model, "messages": body.messages, **further})
    else:
        if further:
            _refuse_chat_fields(exchange, further)
        asked = Generation(body.prompt, body.model)
    async with exchange.prepare(asked) as (generation, model):
        pieces = model.require_tokenizer("model").pieces
        assert isinstance(generation.prompt, Chat | str)
        ids = await asyncio.to_thread(_encode, generation.prompt, body.add_special_tokens, model)
        context = model.generator.architecture.get("max_length")
    spelt = (pieces[id].decode(errors="backslashreplace") for id in ids)
    await exchange.send(
        {
            "count": len(ids),
            "max_model_len": context,
            "tokens": ids,
            "token_strs": list(spelt) if body.return_token_strs else None,
        }
    )


def _refuse_chat_fields(exchange: Exchange[TokenizeRequest], further: dict[str, Any]) -> None:
    """What every route drops, such as `user`, passes here too."""
    chat = {"messages": [{"role": "user", "content": ""}]}
    plain, given = exchange.read_chat(chat), exchange.read_chat(chat | further)
    if replace(given, request_id=plain.request_id) != plain:
        message = f"A chat's fields need `messages`. Beside `prompt` there is {', '.join(further)}."
        raise RequestError(message, param=next(iter(further)), code="unsupported_parameter")


def _encode(prompt: Chat | str, add_special_tokens: bool | None, model: Model) -> list[int]:
    tokenizer = model.require_tokenizer("model")
    limit = max(MOST_TOKENS, int(model.generator.architecture.get("max_length", 0)))
    param, text = (
        ("messages", model.render(prompt)) if isinstance(prompt, Chat) else ("prompt", prompt)
    )
    if tokenizer.exceeds(text, limit):
        message = f"{param}: this route takes a text of up to {limit} tokens. Send it in parts."
        raise RequestError(message, param=param, code="limit_exceeded")
    if isinstance(prompt, Chat):
        return [*(tokenizer.prompt_prefix if add_special_tokens else ()), *model.encode(prompt)]
    if add_special_tokens is False:
        return tokenizer.encode(prompt, control=True)
    return model.encode(prompt)


async def _detokenize(exchange: Exchange[DetokenizeRequest]) -> None:
    ids = exchange.body.tokens
    async with exchange.prepare(Generation(tuple(ids), exchange.body.model)) as (_, model):
        tokenizer = model.require_tokenizer("model")
        if problem := tokenizer.unknown_id(ids):
            raise RequestError(f"tokens: {problem}", param="tokens")
        text = await asyncio.to_thread(tokenizer.decode, ids)
    await exchange.send({"prompt": text})


async def _describe(exchange: Exchange[InfoRequest]) -> None:
    async with exchange.prepare(Generation("", exchange.body.model)) as (_, model):
        tokenizer = model.require_tokenizer("model")
        ends = (
            tokenizer.pieces[id].decode(errors="replace") for id in sorted(tokenizer.end_tokens)
        )
        tokens = {"bos_token": None, "eos_token": next(ends, None), "pad_token": None}
        own = {"chat_template": model.chat_template, "model_max_length": model.context_length}
        await exchange.send({**tokens, **tokenizer.template_variables, **own})

"""`/v1/embeddings`"""

import base64
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, Field

from gateway import (
    Endpoint,
    Exchange,
    Generation,
    Texts,
    UnsupportedError,
    Usage,
    Vectors,
    hookimpl,
)

TRUNCATE = "truncate_prompt_tokens"
Input: TypeAlias = Annotated[str, Field(min_length=1)] | Annotated[list[int], Field(min_length=1)]


def _as_batch(given: object) -> object:
    match given:
        case str() | [int(), *_]:
            return [given]
    return given


class EmbeddingRequest(BaseModel, strict=True):
    model: str = "default"
    input: Annotated[
        list[Input], BeforeValidator(_as_batch, json_schema_input_type=Input | list[Input])
    ] = Field(min_length=1, examples=["Hello!"])
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, description="Keep only this many of the values.")
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = Field(
        None, description="Read only this many of an input's tokens. -1 is as many as fit."
    )


@hookimpl
def gateway_endpoints() -> list[Endpoint[Any]]:
    return [Endpoint("/v1/embeddings", EmbeddingRequest, _respond, is_batchable=True)]


@hookimpl
def gateway_prepare(generation: Generation) -> None:
    """A backend that cuts texts has claimed the field by now."""
    if generation.dialect == "embeddings" and TRUNCATE in generation.fields:
        raise UnsupportedError(TRUNCATE, "it cuts no input")


async def _respond(exchange: Exchange[EmbeddingRequest]) -> None:
    body = exchange.body
    texts = Texts(tuple(each if isinstance(each, str) else tuple(each) for each in body.input))
    fields = body.model_dump(include={TRUNCATE}, exclude_none=True)
    generation = Generation(texts, body.model, dialect="embeddings", fields=fields, stream=False)
    async with exchange.generate(generation) as [reply]:
        events = [event async for event in reply.events]
    [rows] = (each.normalized(body.dimensions) for each in events if isinstance(each, Vectors))
    tokens = sum(each.prompt_tokens for each in events if isinstance(each, Usage))
    as_text = body.encoding_format == "base64"
    written = (base64.b64encode(row).decode() if as_text else row.tolist() for row in rows)
    await exchange.send(
        {
            "object": "list",
            "model": reply.model.name,
            "data": [
                {"object": "embedding", "index": index, "embedding": vector}
                for index, vector in enumerate(written)
            ],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
    )

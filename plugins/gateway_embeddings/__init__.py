"""`/v1/embeddings`"""

import base64
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, Field

from gateway import Endpoint, Exchange, Generation, RequestError, Texts, Usage, Vectors, hookimpl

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


@hookimpl
def gateway_endpoints() -> list[Endpoint[Any]]:
    return [Endpoint("/v1/embeddings", EmbeddingRequest, _respond)]


async def _respond(exchange: Exchange[EmbeddingRequest]) -> None:
    body = exchange.body
    texts = Texts(tuple(each if isinstance(each, str) else tuple(each) for each in body.input))
    generation = Generation(texts, body.model, dialect="embeddings", stream=False)
    async with exchange.generate(generation) as [reply]:
        events = [event async for event in reply.events]
    [rows] = (
        _shortened(each.rows, body.dimensions) for each in events if isinstance(each, Vectors)
    )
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


def _shortened(rows: NDArray[np.float32], dimensions: int | None) -> NDArray[np.float32]:
    """Of length 1, as OpenAI's are."""
    if dimensions and dimensions > rows.shape[1]:
        message = f"dimensions: this model's vectors have {rows.shape[1]} values."
        raise RequestError(message, param="dimensions")
    rows = rows[:, :dimensions]
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.ascontiguousarray(rows / np.maximum(lengths, 1e-12), "<f4")

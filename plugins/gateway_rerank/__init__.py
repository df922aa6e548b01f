"""`/v1/rerank`, in the shape of Cohere's and Jina's."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from gateway import (
    Endpoint,
    Exchange,
    Generation,
    RequestObject,
    Texts,
    UnsupportedError,
    Usage,
    Vectors,
    hookimpl,
)

TRUNCATE, PER_DOCUMENT = "truncate_prompt_tokens", "max_tokens_per_doc"


class Document(RequestObject):
    text: str


class RerankRequest(BaseModel, strict=True):
    model: str = "default"
    query: str = Field(min_length=1, examples=["Where is Lisbon?"])
    documents: list[str | Document] = Field(min_length=1, examples=[["In Portugal.", "A ferry."]])
    top_n: int | None = Field(None, ge=1)
    return_documents: bool | None = Field(None, description="On for /v1, and off for /v2.")
    truncate: bool | None = Field(
        None, description="Cut a document to fit. /v2 reads it in windows."
    )
    max_tokens_per_doc: int | None = Field(None, ge=1, description="Read this much of each.")
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = Field(
        None, description="Cut each so that it has this many tokens with the query."
    )


@hookimpl
def gateway_endpoints() -> list[Endpoint[Any]]:
    return [
        Endpoint(
            f"/v{version}/rerank", RerankRequest, partial(_respond, version == 1), is_batchable=True
        )
        for version in (1, 2)
    ]


@hookimpl
def gateway_prepare(generation: Generation) -> None:
    """A backend that cuts texts has claimed the fields by now."""
    for name in generation.fields if generation.dialect == "rerank" else ():
        raise UnsupportedError(name, "it cuts no input")


async def _respond(is_v1: bool, exchange: Exchange[RerankRequest]) -> None:
    body = exchange.body
    texts = tuple(each if isinstance(each, str) else each.text for each in body.documents)
    cuts = {TRUNCATE: -1} if body.truncate else {}
    cuts |= body.model_dump(include={TRUNCATE, PER_DOCUMENT}, exclude_none=True)
    # Cohere's second version takes long documents. Another server then does as it sees fit.
    is_implied = not (is_v1 or cuts) and body.truncate is None
    dialect, cuts = ("rerank_v2", {TRUNCATE: -1}) if is_implied else ("rerank", cuts)
    prompt = Texts(texts, query=body.query)
    params = {"input": "documents"} | ({TRUNCATE: "truncate"} if body.truncate else {})
    generation = Generation(
        prompt, body.model, dialect=dialect, fields=cuts, stream=False, params=params
    )
    async with exchange.generate(generation) as [reply]:
        events = [event async for event in reply.events]
    [scores] = (each.rows[:, 0].tolist() for each in events if isinstance(each, Vectors))
    tokens = sum(each.prompt_tokens for each in events if isinstance(each, Usage))
    is_shown = is_v1 if body.return_documents is None else body.return_documents
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if is_shown else {})
        for index in sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n]
    ]
    head = {"id": f"rerank-{generation.request_id}", "model": reply.model_name}
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    meta = {
        "api_version": {"version": "1" if is_v1 else "2"},
        "billed_units": {"search_units": 1},
        "tokens": {"input_tokens": tokens, "output_tokens": 0},
    }
    await exchange.send({**head, "results": results, "usage": usage, "meta": meta})

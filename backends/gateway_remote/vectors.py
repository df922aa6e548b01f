"""Embeddings and rankings from a server."""

import base64
import re
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel

from gateway import Event, Texts, Tokenizer, Usage, Vectors
from gateway_common.own_ids import require_own_ids
from gateway_remote.detection import Peer
from gateway_remote.ollama import embed_whole
from gateway_remote.upstream import Upstream
from gateway_remote.wire import Counts

OPENAI_MODEL = re.compile(r"text-embedding-(3-|ada-)")


class Row(BaseModel):
    index: int
    embedding: str | list[float]
    """Some servers answer with numbers, whatever was asked for."""


class Rows(BaseModel):
    data: list[Row]
    usage: Counts = Counts()


def check_ids(texts: Texts, peer: Peer, tokenizer: Tokenizer | None) -> None:
    """Clients send OpenAI's ids, which suit only its models. A gateway checks for itself."""
    if peer.profile.name in ("openai", "gateway") or OPENAI_MODEL.search(peer.model):
        return
    for at, given in enumerate(texts.inputs):
        if not isinstance(given, str):
            require_own_ids(given, tokenizer, f"input[{at}]" if len(texts.inputs) > 1 else "input")


async def embed(
    texts: Texts, native: Mapping[str, Any], peer: Peer, upstream: Upstream
) -> AsyncGenerator[Event, None]:
    body = {"model": peer.model, "input": texts.inputs, "encoding_format": "base64", **native}
    if peer.profile.name == "ollama" and (whole := await embed_whole(body, upstream)):
        yield Vectors(np.array(whole.embeddings, np.float32))
        yield Usage(whole.prompt_eval_count)
        return
    async with upstream.call("embeddings", body) as response:
        content = await upstream.read(response)
    try:
        reply = Rows.model_validate_json(content)
        found = {row.index: row.embedding for row in reply.data}
        rows = np.array([_values(found[index]) for index in range(len(texts.inputs))], np.float32)
        if not rows.size or not np.isfinite(rows).all():
            raise ValueError("They are empty, or not numbers.")
    except (ValueError, KeyError) as error:
        raise upstream.failure("sent malformed embeddings", type(error).__name__) from None
    yield Vectors(rows)
    yield reply.usage.read()


def _values(embedding: str | list[float]) -> object:
    if isinstance(embedding, str):
        return np.frombuffer(base64.b64decode(embedding), "<f4")
    return embedding


class Result(BaseModel, allow_inf_nan=False):
    index: int
    relevance_score: float


class Ranking(BaseModel):
    results: list[Result]
    usage: Counts = Counts()


async def rerank(
    texts: Texts, native: Mapping[str, Any], peer: Peer, upstream: Upstream
) -> AsyncGenerator[Event, None]:
    body = {"model": peer.model, "query": texts.query, "documents": texts.inputs, **native}
    async with upstream.call("rerank", body) as response:
        content = await upstream.read(response)
    try:
        reply = Ranking.model_validate_json(content)
        found = {result.index: result.relevance_score for result in reply.results}
        rows = np.array([[found[index]] for index in range(len(texts.inputs))], np.float32)
    except (ValueError, KeyError) as error:
        raise upstream.failure("sent a malformed ranking", type(error).__name__) from None
    yield Vectors(rows)
    yield reply.usage.read()

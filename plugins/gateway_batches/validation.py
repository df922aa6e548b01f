"""Checks a new batch's lines, and stores them."""

import asyncio
from collections.abc import Iterator
from typing import IO, TypeAlias

from gateway import BatchRequest, Gateway, RequestError
from gateway_batches.files import CHUNK_BYTES
from gateway_batches.store import Batch, Batches

Read: TypeAlias = tuple[int, BatchRequest | RequestError]

MOST_LINES, MOST_MODELS, MOST_PROBLEMS = 1_000_000, 256, 100
LONGEST_ID, LONGEST_LINE = 512, 2**24


async def submit(gateway: Gateway, batches: Batches, batch: Batch, lines: IO[bytes]) -> None:
    """It is then in progress, or has failed with its `problems`, and has run no line."""
    size, reader = lines.tell(), BatchRequest.lines_of(lines, LONGEST_LINE)
    lines.seek(0)
    try:
        await batches.begin(batch, size)
        while len(batch.problems) < MOST_PROBLEMS and (
            some := await asyncio.to_thread(_read_some, reader)
        ):
            good = [
                (number, it)
                for number, read in some
                if (it := _checked(gateway, batch, number, read))
            ]
            for at in await batches.add_lines(batch, [request for _, request in good]):
                error = RequestError("custom_id: an earlier line has it too.", param="custom_id")
                _note(batch, good[at][0], error)
        if not (batch.total or batch.problems):
            _note(batch, None, RequestError("The file has no lines."))
        if batch.problems:
            batch.total = 0
        await batches.finish_validating(batch)
    except BaseException:
        await asyncio.shield(batches.delete(batch))
        raise


def model_meant(gateway: Gateway, name: str) -> str | None:
    """None for a route. It refuses a name that the caller may not use."""
    model = gateway.find_model(name)
    return model.name if model else None


def _read_some(reader: Iterator[tuple[int, bytes]]) -> list[Read]:
    some, size = list[Read](), 0
    try:
        for number, text in reader:
            try:
                some.append((number, BatchRequest.read(text)))
            except RequestError as error:
                some.append((number, error))
            if (size := size + len(text)) > CHUNK_BYTES or len(some) == 512:
                break
    except RequestError as error:
        some.append((0, RequestError(f"The file {error}")))
    return some


def _checked(
    gateway: Gateway, batch: Batch, number: int, request: BatchRequest | RequestError
) -> BatchRequest | None:
    try:
        if isinstance(request, RequestError):
            raise request
        if request.url != batch.endpoint:
            raise RequestError(f"url: should be the batch's {batch.endpoint}.", param="url")
        if len(request.custom_id) > LONGEST_ID:
            raise RequestError(
                f"custom_id: it has over {LONGEST_ID} characters.", param="custom_id"
            )
        name = request.body.get("model")
        if (name := name if isinstance(name, str) else "default") not in batch.models:
            if len(batch.models) == MOST_MODELS:
                raise RequestError(
                    f"The batch names over {MOST_MODELS} models.", param="body.model"
                )
            batch.models[name] = model_meant(gateway, name)
        if batch.total == MOST_LINES:
            raise RequestError(f"The batch has over {MOST_LINES} lines.", code="limit_exceeded")
    except RequestError as error:
        _note(batch, number or None, error)
        return None
    batch.total += 1
    return request


def _note(batch: Batch, line: int | None, error: RequestError) -> None:
    if len(batch.problems) < MOST_PROBLEMS:
        problem = {"code": error.code or "invalid_line", "message": str(error)[:1024]}
        batch.problems.append({**problem, "line": line, "param": error.param and error.param[:256]})

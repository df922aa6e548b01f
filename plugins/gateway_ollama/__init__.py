"""Ollama's routes under `/api`, where every feature works, and the models in its store."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from pydantic import BaseModel

from gateway import (
    ContextError,
    Endpoint,
    Exchange,
    Gateway,
    GatewayError,
    Generation,
    LocalModel,
    RequestError,
    Texts,
    UnsupportedError,
    Usage,
    Vectors,
    hookimpl,
)
from gateway_ollama import store
from gateway_ollama.catalogue import Catalogue, PullRequest, ShowRequest
from gateway_ollama.pull import pull
from gateway_ollama.reply import ReplyWriter, nanoseconds_since
from gateway_ollama.requests import (
    REFUSED,
    ChatRequest,
    EmbedRequest,
    GenerateRequest,
    OneEmbeddingRequest,
)

if TYPE_CHECKING:
    from fastapi import FastAPI

API_VERSION = "0.12.11"
"""Clients choose their features by it. This release of Ollama's has the fields that are served."""
NOT_MANAGED = "This server's models are set by its operator, in its configuration."


class Anything(BaseModel, extra="allow"):
    pass


class Ollama:
    @hookimpl(trylast=True)
    def gateway_routes(self, app: "FastAPI", gateway: Gateway) -> None:
        from fastapi.responses import JSONResponse

        self._gateway = gateway
        self._catalogue = Catalogue(gateway)

        # Not an endpoint, since its body is not JSON.
        @app.api_route("/api/blobs/{digest}", methods=["POST", "HEAD"], include_in_schema=False)
        async def blobs() -> JSONResponse:
            return JSONResponse({"error": NOT_MANAGED}, 400)

    @hookimpl
    def gateway_local_models(self, folder: Path | None) -> list[LocalModel]:
        return list(store.models(folder))

    @hookimpl
    def gateway_endpoints(self) -> list[Endpoint[Any]]:
        def route(
            name: str,
            body: type[BaseModel],
            respond: Callable[[Exchange[Any]], Awaitable[None]],
            method: Literal["POST", "GET", "DELETE"] = "POST",
        ) -> Endpoint[Any]:
            return Endpoint(
                f"/api/{name}",
                body,
                respond,
                method=method,
                error_body=_error_body,
                is_lenient=True,
                is_batchable=respond in (self._generate, self._embed),
            )

        return [
            route("chat", ChatRequest, self._generate),
            route("generate", GenerateRequest, self._generate),
            route("embed", EmbedRequest, self._embed),
            route("embeddings", OneEmbeddingRequest, self._embed),
            route("show", ShowRequest, lambda it: self._catalogue.show(it)),
            route("tags", Anything, lambda it: self._catalogue.all(it), "GET"),
            route("ps", Anything, lambda it: self._catalogue.loaded(it), "GET"),
            route("version", Anything, lambda it: it.send({"version": API_VERSION}), "GET"),
            route("pull", PullRequest, self._pull),
            *(route(name, Anything, _refuse) for name in ("push", "create", "copy")),
            route("delete", Anything, _refuse, "DELETE"),
        ]

    async def _generate(self, exchange: Exchange[ChatRequest | GenerateRequest]) -> None:
        body, model = exchange.body, await self._catalogue.own_name(exchange.body.model)
        writer = ReplyWriter(body, exchange.arrived_at)
        if body.is_empty():
            return await exchange.send(writer.empty(await self._manage(exchange, model)))
        exchange.omit(*body.omitted())
        generation = exchange.with_fields(body.generation(model), body.take_options(), REFUSED)
        async with exchange.generate(generation) as [reply]:
            writer.note_loaded()
            if not body.stream:
                return await exchange.send(await writer.whole(reply.events))
            async with exchange.stream("ndjson") as send:
                async for line in writer.lines(reply.events):
                    await send(line)

    async def _manage(self, exchange: Exchange[Any], name: str) -> str:
        """A request with no prompt loads its model, or with a `keep_alive` of 0 unloads it."""
        if re.fullmatch(r"0+(\.0*)?[a-z]*", str(exchange.body.keep_alive)):
            self._gateway.require_admin()
            if model := self._gateway.find_model(name):
                await self._gateway.unload(model)
            return "unload"
        with suppress(UnsupportedError):  # A remote model has nothing to load.
            async with exchange.prepare(Generation("", name)):
                pass
        exchange.omit(*exchange.body.omitted(), *(exchange.body.model_extra or ()))
        return "load"

    async def _pull(self, exchange: Exchange[PullRequest]) -> None:
        await pull(self._gateway, exchange, await self._catalogue.own_name(exchange.body.wanted))

    async def _embed(self, exchange: Exchange[EmbedRequest | OneEmbeddingRequest]) -> None:
        body, model = exchange.body, await self._catalogue.own_name(exchange.body.model)
        if not body.texts():  # It asks only that the model be loaded.
            await self._manage(exchange, model)
            return await exchange.send({"model": body.model, "embeddings": [], "embedding": []})
        # A backend that cuts no text refuses a long one, or its server does as it sees fit.
        fields = {"truncate_prompt_tokens": -1} if body.truncate else {}
        texts = Texts(body.texts())
        generation = Generation(
            texts, model, dialect="ollama", fields=fields, stream=False, params=body.params
        )
        async with exchange.generate(generation) as [reply]:
            load_duration = nanoseconds_since(exchange.arrived_at)
            events = [event async for event in reply.events]
        exchange.omit(*body.omitted())
        [vectors] = (each for each in events if isinstance(each, Vectors))
        rows = vectors.normalized(body.dimensions).tolist()
        if isinstance(body, OneEmbeddingRequest):
            return await exchange.send({"embedding": rows[0]})
        await exchange.send(
            {
                "model": body.model,
                "embeddings": rows,
                "total_duration": nanoseconds_since(exchange.arrived_at),
                "load_duration": load_duration,
                "prompt_eval_count": sum(
                    it.prompt_tokens for it in events if isinstance(it, Usage)
                ),
            }
        )


async def _refuse(exchange: Exchange[Anything]) -> NoReturn:
    raise RequestError(NOT_MANAGED, code="unsupported_route")


def _error_body(error: GatewayError) -> dict[str, Any]:
    if isinstance(error, ContextError):  # In Ollama's words.
        sizes = f" ({error.tokens} > {error.limit} tokens)" if error.tokens and error.limit else ""
        return {"error": f"the input length exceeds the context length{sizes}"}
    return {"error": str(error)}

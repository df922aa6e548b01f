"""/v1/models"""

from typing import Any

from fastapi import FastAPI

from gateway.core import Gateway
from gateway.models import Model


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [_describe(model) for model in gateway.models]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        return _describe(gateway.find_model(name))


def _describe(model: Model) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": model.backend,
    }

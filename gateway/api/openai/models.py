"""/v1/models"""

import time
from typing import Any

from fastapi import FastAPI

from gateway.core import Core


def add_routes(app: FastAPI, gateway: Core) -> None:
    started = int(time.time())

    def describe(name: str) -> dict[str, Any]:
        model = gateway.find_model(name)
        return {
            "id": name if not model or name in model.settings.adapters else model.name,
            "object": "model",
            "created": started,
            "owned_by": model.backend if model else gateway.registry.added[name],
            "max_model_len": model.context_length if model else None,
            "sees_images": bool(model and model.state == "loaded" and model.generator.sees_images),
        }

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        models = list(map(describe, gateway.model_names()))
        # A gateway in front of this one reads them, to know what it can pass on.
        fields = {name: list(each.owners) for name, each in gateway.fields.items()}
        return {"object": "list", "data": models, "gateway_fields": fields}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        return describe(name)

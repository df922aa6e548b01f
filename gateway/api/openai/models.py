"""/v1/models"""

import time
from typing import Any

from fastapi import FastAPI

from gateway.context import current_request
from gateway.core import Core


def add_routes(app: FastAPI, gateway: Core) -> None:
    started = int(time.time())

    def describe(name: str) -> dict[str, Any]:
        owner = gateway.registry.added.get(name)
        if not owner or name not in gateway.registry.names(current_request().key):
            model = gateway.registry.find(name, current_request().key)
            name, owner = model.name, model.backend
        return {"id": name, "object": "model", "created": started, "owned_by": owner}

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        names = gateway.registry.names(current_request().key)
        # A gateway in front of this one reads them, to know what it can pass on.
        fields = {name: list(each.owners) for name, each in gateway.fields.items()}
        return {"object": "list", "data": list(map(describe, names)), "gateway_fields": fields}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        return describe(name)

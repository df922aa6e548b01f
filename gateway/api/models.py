"""/v1/models"""

import time
from typing import Any

from fastapi import FastAPI

from gateway.core import Gateway


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    started = int(time.time())

    def describe(name: str) -> dict[str, Any]:
        owner, created = gateway.directory.added.get(name), started
        if not owner or name not in gateway.directory.names():
            model = gateway.directory.find(name)
            name, owner, created = model.name, model.backend, model.created
        return {"id": name, "object": "model", "created": created, "owned_by": owner}

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        names = gateway.directory.names()
        # A gateway in front of this one reads them, to know what it can pass on.
        fields = {route: list(each.owners) for route, each in gateway.fields.items()}
        return {"object": "list", "data": list(map(describe, names)), "gateway_fields": fields}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        return describe(name)

"""/v1/models"""

import time
from typing import Any

from fastapi import FastAPI

from gateway.core import Gateway


def add_routes(app: FastAPI, gateway: Gateway) -> None:
    started = int(time.time())

    def describe(name: str) -> dict[str, Any]:
        owner, created = gateway.added_names.get(name), started
        if not owner:
            model = gateway.find_model(name)
            name, owner, created = model.name, model.backend, model.created
        return {"id": name, "object": "model", "created": created, "owned_by": owner}

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        names = [*(model.name for model in gateway.models), *gateway.added_names]
        # A gateway in front of this one reads them, to know what it can pass on.
        fields = {route: list(each.owners) for route, each in gateway.fields.items()}
        return {"object": "list", "data": list(map(describe, names)), "gateway_fields": fields}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        return describe(name)

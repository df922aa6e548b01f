"""/v1/models"""

import time
from datetime import UTC, datetime
from typing import Any

from fastapi import FastAPI, Request

from gateway.core import Core
from gateway.model import Model


def add_routes(app: FastAPI, gateway: Core) -> None:
    started = int(time.time())

    async def describe(name: str, model: Model | None) -> dict[str, Any]:
        info = await model.describe() if model else None
        abilities = info.abilities if info else ()
        return {
            "id": name if not model or name in model.settings.adapters else model.name,
            "object": "model",
            "created": started,
            "owned_by": model.backend if model else gateway.registry.added[name],
            "max_model_len": model.context_length if model else None,
            "abilities": abilities if info else None,
            "sees_images": "see" in abilities,
            "hears": "hear" in abilities,
        }

    async def describe_to(request: Request, name: str, model: Model | None) -> dict[str, Any]:
        """Anthropic's API has the same path."""
        own = await describe(name, model)
        if "anthropic-version" not in request.headers:
            return own
        unknown = ("capabilities", "deprecated_at", "line", "retires_at", "max_tokens")
        return {
            **own,
            **dict.fromkeys(unknown),
            "type": "model",
            "display_name": own["id"],
            "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": own["max_model_len"],
        }

    @app.get("/v1/models")
    async def list_models(request: Request) -> dict[str, Any]:
        await gateway.refresh_models()
        found = {name: gateway.find_model(name) for name in gateway.model_names()}
        models = [await describe_to(request, name, model) for name, model in found.items()]
        # A gateway in front of this one reads them, to know what it can pass on.
        fields = {name: list(each.owners) for name, each in gateway.fields.items()}
        listing = {"object": "list", "data": models, "gateway_fields": fields}
        if "anthropic-version" not in request.headers:
            return listing
        ids = [each["id"] for each in models] or [None]
        return {**listing, "has_more": False, "first_id": ids[0], "last_id": ids[-1]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(request: Request, name: str) -> dict[str, Any]:
        await gateway.refresh_models(name)
        return await describe_to(request, name, gateway.find_model(name))

"""/v1/models"""

import time
from datetime import UTC, datetime
from typing import Any

from fastapi import FastAPI, Request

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
            "sees_images": bool(
                model and model.state == "loaded" and model.capabilities.sees_images
            ),
            "hears": bool(model and model.state == "loaded" and model.capabilities.hears),
        }

    def describe_to(request: Request, name: str) -> dict[str, Any]:
        """Anthropic's API has the same path."""
        own = describe(name)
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
        models = [describe_to(request, name) for name in gateway.model_names()]
        # A gateway in front of this one reads them, to know what it can pass on.
        fields = {name: list(each.owners) for name, each in gateway.fields.items()}
        listing = {"object": "list", "data": models, "gateway_fields": fields}
        if "anthropic-version" not in request.headers:
            return listing
        ids = [each["id"] for each in models] or [None]
        return {**listing, "has_more": False, "first_id": ids[0], "last_id": ids[-1]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(request: Request, name: str) -> dict[str, Any]:
        return describe_to(request, name)

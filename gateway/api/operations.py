"""The routes for operators: liveness, readiness, the models' states, usage, and reloading."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict
from datetime import date, timedelta
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Query

from gateway.context import current_caller
from gateway.core import Core
from gateway.errors import GatewayError, RequestError, StartupError
from gateway.models.model import HostedModel
from gateway.models.pool import LoadError
from gateway.models.registry import may_use
from gateway.reload import Reloader
from gateway.usage import today

logger = logging.getLogger("gateway")

Days = Annotated[int, Query(ge=1, le=36_500)]
USUAL_DAYS = 30


def add_routes(app: FastAPI, gateway: Core, reloader: Reloader) -> None:
    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> dict[str, str]:
        if gateway.state != "serving":
            raise GatewayError(f"The server is {gateway.state}.", code=gateway.state, status=503)
        if not await _any_can_serve(gateway.models):
            raise GatewayError("No model can serve.", code="model_unavailable", status=503)
        return {"status": "ready"}

    async def require_admin() -> None:
        gateway.require_admin()

    admin = [Depends(require_admin)]

    @app.post("/admin/reload", dependencies=admin)
    async def reload() -> dict[str, Any]:
        if gateway.allowed_models() is not None:
            message = "This needs an admin's key that has no `models`."
            raise RequestError(message, code="admin_key_required", status=403)
        try:
            return asdict(await reloader.reload())
        except StartupError as error:
            raise RequestError(f"Nothing has changed. {error}", code="invalid_config") from None

    @app.get("/admin/models", dependencies=admin)
    async def model_states() -> dict[str, Any]:
        key = gateway.current_key()
        allowed = (model for model in gateway.models if may_use(key, model.name))
        return {"data": list(map(_describe, allowed))}

    @app.get("/admin/usage", dependencies=admin)
    async def everyones_usage(days: Days = USUAL_DAYS) -> dict[str, Any]:
        rows, key = await gateway.ledger.report(_first_of(days), None), gateway.current_key()
        return {"data": [row for row in rows if may_use(key, row["model"])]}

    @app.get("/v1/usage")
    async def own_usage(days: Days = USUAL_DAYS) -> dict[str, Any]:
        caller, key = current_caller(), gateway.current_key()
        return {
            "data": await gateway.ledger.report(_first_of(days), caller.digest),
            "tokens_today": gateway.ledger.spent_today(caller),
            "tokens_per_day": key.tokens_per_day if key else None,
        }

    @app.post("/admin/models/{name:path}/load", dependencies=admin)
    async def load_model(name: str) -> dict[str, Any]:
        await gateway.refresh_models(name)
        try:
            await gateway.load(model := gateway.registry.find(name, gateway.current_key()))
        except LoadError as error:
            error.args = (f"The model '{name}' failed to load: {error.cause}",)
            raise
        return _describe(model)

    @app.post("/admin/models/{name:path}/unload", dependencies=admin)
    async def unload_model(name: str) -> dict[str, Any]:
        await gateway.unload(model := gateway.registry.find(name, gateway.current_key()))
        return _describe(model)


def _first_of(days: int) -> date:
    return today() - timedelta(days - 1)


async def _any_can_serve(models: Sequence[HostedModel]) -> bool:
    """A probe has about a second, so it cannot wait for a remote server that is down."""
    checks = [asyncio.create_task(_can_serve(model)) for model in models]
    try:
        for check in asyncio.as_completed(checks):
            if await check:
                return True
        return False
    finally:
        for check in checks:
            check.cancel()


async def _can_serve(model: HostedModel) -> bool:
    """One that failed is tried again only by a request, which must be able to reach a lazy one."""
    if model.lifecycle.outage:
        return False
    if model.state != "loaded":
        return model.state != "failed" or model.settings.lazy
    try:
        return await model.generator.healthy()
    except Exception:
        logger.exception("The health check of %s failed", model.name)
        return False


def _describe(model: HostedModel) -> dict[str, Any]:
    now = time.monotonic()
    return {
        "id": model.name,
        "state": model.state,
        "backend": model.backend,
        "requests": model.load,
        "hit_rate": model.cached_tokens / model.prompt_tokens if model.prompt_tokens else None,
        "gauges": model.gauges(),
        "running": [
            {
                "id": it.context.request_id,
                "key": it.context.caller.name,
                "seconds": round(now - it.began, 1),
                "tokens": it.tokens,
                "prompt_progress": it.context.progress,
            }
            for it in model.leases
            if it.generation
        ],
    }

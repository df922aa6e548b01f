"""An OpenTelemetry span for each generation, once there is an endpoint to send them to."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from gateway import Generation, Model, Outcome, StartupError, hookimpl

if TYPE_CHECKING:
    from fastapi import FastAPI

    from gateway_tracing.spans import Spans

VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


class Tracing:
    class Settings(BaseModel):
        endpoint: str | None = Field(None, pattern="^https?://")

    def __init__(self, settings: Settings) -> None:
        self._spans: Spans | None = None
        if not (settings.endpoint or any(map(os.environ.get, VARIABLES))):
            return
        try:
            from gateway_tracing import spans
        except ImportError:
            if settings.endpoint:  # The variables may be meant for another program.
                raise StartupError(
                    "it needs the `tracing` extra: pip install '.[tracing]'"
                ) from None
        else:
            self._spans = spans.Spans(settings.endpoint)

    @hookimpl
    def gateway_routes(self, app: "FastAPI") -> None:
        if self._spans:
            app.add_middleware(self._spans.following_callers)

    @hookimpl
    @asynccontextmanager
    async def gateway_lifespan(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            if self._spans:
                await asyncio.to_thread(self._spans.close)

    @hookimpl
    def gateway_finished(self, generation: Generation, model: Model, outcome: Outcome) -> None:
        if self._spans:
            self._spans.record(generation, model, outcome)

"""Spans by OpenTelemetry's conventions for generative AI. They hold no text of a user's."""

import os
import time
from contextvars import ContextVar
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.propagate import extract
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway import Generation, Model, Outcome, Texts

OPERATIONS = {"completions": "text_completion"}
ASKED = ("max_tokens", "temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty")
PARENT: ContextVar[Context | None] = ContextVar("parent", default=None)


class Spans:
    def __init__(self, endpoint: str | None) -> None:
        name = os.environ.get("OTEL_SERVICE_NAME") or "gateway"
        self._provider = TracerProvider(resource=Resource.create({"service.name": name}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("gateway")

    @staticmethod
    def following_callers(app: ASGIApp) -> ASGIApp:
        async def follow(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                PARENT.set(extract(Headers(scope=scope)))
            await app(scope, receive, send)

        return follow

    def record(self, generation: Generation, model: Model, outcome: Outcome) -> None:
        operation = OPERATIONS.get(generation.dialect, generation.dialect)
        facts = {"operation.name": operation, **_facts(generation, model, outcome)}
        attributes = {f"gen_ai.{name}": value for name, value in facts.items() if value is not None}
        began = time.time_ns() - int(outcome.seconds * 1e9)
        span = self._tracer.start_span(
            f"{operation} {model.name}", PARENT.get(), SpanKind.SERVER, attributes, start_time=began
        )
        if error := outcome.error:
            span.set_attribute("error.type", error.code or str(error.status))
            span.set_status(StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()


def _facts(generation: Generation, model: Model, outcome: Outcome) -> dict[str, Any]:
    sampling, usage = generation.sampling, outcome.usage
    facts = {
        "provider.name": model.backend,
        "request.model": generation.model[:200],
        "response.model": model.name,
        "usage.input_tokens": usage and usage.prompt_tokens,
    }
    if isinstance(generation.prompt, Texts):
        return facts
    # A client's integers may be wider than a span's.
    asked = ((name, getattr(sampling, name)) for name in (*ASKED, "seed"))
    return facts | {
        **{f"request.{name}": value for name, value in asked if abs(value or 0) < 2**63},
        "request.choice.count": sampling.n,
        "response.finish_reasons": outcome.finish_reasons,
        "response.time_to_first_chunk": outcome.first_token_seconds,
        "usage.output_tokens": usage and usage.completion_tokens,
        "usage.cache_read.input_tokens": usage and usage.cached_tokens,
    }

"""`/metrics`, for Prometheus."""

from contextlib import suppress
from typing import TYPE_CHECKING

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from pydantic import BaseModel

from gateway import Gateway, Model, Outcome, hookimpl
from gateway_metrics.gauges import LABELS, Gauges
from gateway_metrics.own_models import OwnModels

if TYPE_CHECKING:
    from fastapi import FastAPI

# From a GPU's token to a CPU's long reply.
BUCKETS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
TOKENS = ("prompt", "cached", "completion", "reasoning", "draft", "accepted_draft")


class Metrics:
    class Settings(BaseModel):
        admin_only: bool = False

    def __init__(self, settings: Settings) -> None:
        self._admin_only = settings.admin_only
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"gateway_{name}", help, labels, registry=registry)

        def timer(name: str, help: str, *labels: str) -> Histogram:
            name = f"gateway_{name}_seconds"
            return Histogram(name, help, labels, registry=registry, buckets=BUCKETS)

        self._http = counter("http_requests", "HTTP requests.", "route", "status")
        self._generations = counter("generations", "Generations that ended.", *LABELS, "outcome")
        self._errors = counter(
            "errors", "Generations that were refused or failed.", *LABELS, "status"
        )
        self._tokens = {
            it: counter(f"{it}_tokens", f"{it.replace('_', ' ').capitalize()} tokens.", *LABELS)
            for it in TOKENS
        }
        self._http_time = timer("http_request", "The time of an HTTP request.", "route")
        self._time = timer("generation", "The time of a generation, with its wait.", *LABELS)
        self._first_token = timer("first_token", "The time to a first token.", *LABELS)
        self._per_token = timer("per_token", "A generation's mean time between tokens.", *LABELS)

    @hookimpl
    def gateway_routes(self, app: "FastAPI", gateway: Gateway) -> None:
        from fastapi import Response

        self._registry.register(Gauges(gateway.models))

        @app.get("/metrics", response_class=Response)
        async def metrics() -> Response:
            if self._admin_only and not gateway.may_monitor():
                gateway.require_admin()
            self._drop_all_but({model.name for model in gateway.models})
            models = None if gateway.may_monitor() else gateway.allowed_models()
            shown = self._registry if models is None else OwnModels(self._registry, models)
            return Response(generate_latest(shown), media_type=CONTENT_TYPE_LATEST)

    def _drop_all_but(self, models: set[str]) -> None:
        timers = self._time, self._first_token, self._per_token
        for metric in (self._generations, self._errors, *self._tokens.values(), *timers):
            samples = (sample for family in metric.collect() for sample in family.samples)
            for sample in [it for it in samples if it.labels["model"] not in models]:
                with suppress(KeyError):  # A series has several samples.
                    metric.remove(*(it for name, it in sample.labels.items() if name != "le"))

    @hookimpl
    def gateway_responded(self, route: str | None, status: int, seconds: float) -> None:
        self._http.labels(route or "none", status).inc()
        self._http_time.labels(route or "none").observe(seconds)

    @hookimpl
    def gateway_finished(self, model: Model, outcome: Outcome) -> None:
        labels, usage, error = (model.name, model.backend), outcome.usage, outcome.error
        ending = "error" if error else "ok" if outcome.is_complete else "left"
        self._generations.labels(*labels, ending).inc()
        if error:
            self._errors.labels(*labels, error.status).inc()
        if (first := outcome.first_token_seconds) is not None:
            self._first_token.labels(*labels).observe(first)
        if not usage:
            return
        for kind, counter in self._tokens.items():
            counter.labels(*labels).inc(max(getattr(usage, f"{kind}_tokens"), 0))
        if not outcome.is_complete:
            return
        self._time.labels(*labels).observe(outcome.seconds)
        steps = usage.completion_tokens / max(len(outcome.finish_reasons), 1) - 1
        if first is not None and steps >= 1:
            self._per_token.labels(*labels).observe((outcome.seconds - first) / steps)

"""What the models hold now, read when Prometheus asks."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gateway import Model

LABELS = ("model", "backend")
GAUGES = {
    "loaded": "1 while the model is in memory.",
    "open": "Generations that are running or waiting, for the engine or for the model to load.",
    "running": "Generations in the engine's batch.",
    "waiting": "Generations in the engine's queue.",
    "cache_tokens": "Tokens in the cache, live or kept for reuse.",
    "cache_capacity": "Tokens that the cache can hold.",
    "cache_bytes": "What the tokens and sequences in the cache take.",
    "cache_capacity_bytes": "What the cache takes when it is full.",
    "weight_bytes": "What the weights take.",
    "saved_memory_bytes": "What saved prompts and checkpoints take in memory.",
    "saved_disk_bytes": "What saved prompts take on disk.",
    "context_length": "The longest prompt and reply, in tokens.",
}


class Gauges(Collector):
    def __init__(self, models: Sequence[Model]) -> None:
        self._models = models

    def collect(self) -> Iterator[GaugeMetricFamily]:
        readings = {(model.name, model.backend): _read(model) for model in self._models}
        for name, help in GAUGES.items():
            family = GaugeMetricFamily(f"gateway_{name}", help, labels=LABELS)
            for labels, values in readings.items():
                if name in values:
                    family.add_metric(labels, values[name])
            yield family


def _read(model: Model) -> dict[str, int]:
    return {"loaded": int(model.state == "loaded"), "open": model.load, **model.gauges()}

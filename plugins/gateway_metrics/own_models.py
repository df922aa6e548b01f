"""The part of the metrics that a key for some of the models may read."""

from collections.abc import Iterator, Sequence

from prometheus_client import Metric
from prometheus_client.registry import Collector


class OwnModels(Collector):
    def __init__(self, everything: Collector, models: Sequence[str]) -> None:
        self._everything = everything
        self._models = models

    def collect(self) -> Iterator[Metric]:
        """Without the series that have no model, since they count the others' traffic too."""
        for family in self._everything.collect():
            own = Metric(family.name, family.documentation, family.type, family.unit)
            own.samples = [it for it in family.samples if it.labels.get("model") in self._models]
            if own.samples:
                yield own

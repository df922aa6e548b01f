"""The second half of a step: after a forward pass, sample for all its requests together."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import TypeAlias

from gateway.decoding.draws import Draw, Sample
from gateway.engine.request.request import Request
from gateway.plugins.attribution import to_gateway_error

Sampler: TypeAlias = Callable[[Sequence[Draw]], Sequence[Sample | None]]


def advance(requests: Sequence[Request], sample: Sampler) -> None:
    """Resumes each request until it has finished, must wait, or needs another pass.

    That takes one call of `sample`, and one more for each position that was fed ahead and accepted.
    """
    _run_other_models([each for each in requests if each.driver.auxiliary_sequences])
    while asking := [(each, wanted) for each in requests if (wanted := each.resume())]:
        requests = [request for request, _ in asking]
        draws = [draw for _, wanted in asking for draw in wanted.draws]
        try:
            samples = sample(draws) if draws else []
            if len(samples) != len(draws):
                raise ValueError(f"It gave {len(samples)} samples for {len(draws)} draws.")
        except Exception as cause:
            error = to_gateway_error(cause, "The backend")
            for request in requests:
                request.fail(error)
            return
        rest = iter(samples)
        for _, wanted in asking:
            wanted.samples = list(islice(rest, len(wanted.draws)))


def _run_other_models(requests: Sequence[Request]) -> None:
    batches = defaultdict(list)
    for request in requests:
        for model, sequence in request.driver.auxiliary_sequences:
            if not sequence.done and request.state != "finished":
                batches[model].append((request, sequence))
    for model, batch in batches.items():
        wanted = [(it.tokens.array, own.generation.cache_scope, it.ahead + 1) for own, it in batch]
        try:
            rows = model.rows(wanted)
        except Exception as cause:
            error = to_gateway_error(cause, "A companion's model")
            for request, _ in batch:
                request.fail(error)
        else:
            for (_, sequence), own in zip(batch, rows, strict=True):
                sequence.rows, sequence.next_row = own, sequence.length

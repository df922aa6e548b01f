"""The second half of a step: after a forward pass, sample for all its requests together."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import TypeAlias

from gateway.decoding.draws import Draw, Sample
from gateway.engine.request import Request
from gateway.plugins.attribution import to_gateway_error

Sampler: TypeAlias = Callable[[Sequence[Draw]], Sequence[Sample | None]]


def advance(requests: Sequence[Request], sample: Sampler) -> None:
    """Resumes each request until it has finished, or needs another pass.

    That takes one call of `sample`, and one more for each position that was fed ahead and accepted.
    """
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

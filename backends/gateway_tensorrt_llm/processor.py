"""The logits processor that the library is given. It leaves only the gateway's token possible."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from uuid import uuid4

import torch
from torch import Tensor

from gateway import InlineChoice
from gateway_common.device_logits import sample_draws, split_rows

logger = logging.getLogger("gateway.tensorrt_llm")

_CHOICES: dict[str, InlineChoice] = {}


@dataclass(frozen=True)
class Processor:
    """Only a handle, since the library pickles it even within one process."""

    key: str
    vocabulary: int

    def __call__(
        self, request: int, logits: Tensor, ids: list[list[int]], stream: object, client: object
    ) -> None:
        if not (choice := _CHOICES.get(self.key)):
            return
        try:
            row = logits[0, :, : self.vocabulary].to(torch.float32, copy=True)
            if row.is_cuda:  # The draw runs on another thread, and so on another stream.
                torch.cuda.current_stream(row.device).synchronize()
            if (token := choice.draw(ids[0], split_rows(row)[0], sample_draws)) is not None:
                logits.fill_(-math.inf)
                logits[..., token].zero_()
        except Exception:  # It would fail every request. This one fails when its token is wrong.
            logger.exception("The logits processor failed")


@contextmanager
def processor_for(choice: InlineChoice, vocabulary: int) -> Iterator[Processor]:
    """Afterwards it does nothing, since an aborted request may still get a few passes."""
    _CHOICES[key := uuid4().hex] = choice
    try:
        yield Processor(key, vocabulary)
    finally:
        del _CHOICES[key]

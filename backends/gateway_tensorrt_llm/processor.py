"""The logits processor that the library is given. It leaves only the gateway's token possible."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias
from uuid import uuid4

import torch
from torch import Tensor

from gateway import Logits
from gateway_common.device_logits import split_rows

logger = logging.getLogger("gateway.tensorrt_llm")

Drawer: TypeAlias = Callable[[Sequence[int], Logits], int | None]

_DRAWERS: dict[str, Drawer] = {}


@dataclass(frozen=True)
class Processor:
    """Only a handle, since the library pickles it even within one process."""

    key: str
    vocabulary: int

    def __call__(
        self, request: int, logits: Tensor, ids: list[list[int]], stream: object, client: object
    ) -> None:
        if not (draw := _DRAWERS.get(self.key)):
            return
        try:
            row = logits[0, :, : self.vocabulary].to(torch.float32, copy=True)
            if row.is_cuda:  # The draw runs on another thread, and so on another stream.
                torch.cuda.current_stream(row.device).synchronize()
            if (token := draw(ids[0], split_rows(row)[0])) is not None:
                logits.fill_(-math.inf)
                logits[..., token].zero_()
        except Exception:  # It would fail every request. This one fails when its token is wrong.
            logger.exception("The logits processor failed")


@contextmanager
def processor_for(draw: Drawer, vocabulary: int) -> Iterator[Processor]:
    """Afterwards it does nothing, since an aborted request may still get a few passes."""
    _DRAWERS[key := uuid4().hex] = draw
    try:
        yield Processor(key, vocabulary)
    finally:
        del _DRAWERS[key]

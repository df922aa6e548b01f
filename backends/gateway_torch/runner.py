"""What the two runners share: a model of transformers', and the way into it and out of it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gateway import Capacity, Draw, Feed, Logits, Runner, Sample, Tokenizer
from gateway_common.device_logits import DeviceLogits, sample_draws, split_rows
from gateway_common.passes import in_passes
from gateway_torch.adapters import Adapters
from gateway_torch.quantization import precision_of
from gateway_torch.threads import prepare_thread

TOLERANCES = {torch.float32: 0.01, torch.float16: 0.25, torch.bfloat16: 1.5}


class TorchRunner(Runner):
    way: str
    """How it runs the model, for the log."""
    lora: Adapters | None = None

    def __init__(self, model: Any, tokenizer: Tokenizer, capacity: Capacity, threads: int) -> None:
        self._model = model
        self._threads = threads
        self._device: torch.device = model.device
        self._dtype: torch.dtype = model.dtype
        self.tokenizer = tokenizer
        self.tolerance = TOLERANCES[precision_of(model)]
        self.capacity = capacity

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        prepare_thread(self._threads, self._device)
        return in_passes(feeds, lambda feed: feed.adapter, self._one_pass)

    def _one_pass(self, feeds: Sequence[Feed]) -> list[Logits]:
        if self.lora:
            self.lora.active = feeds[0].adapter
        return split_rows(self._logits(feeds))

    def sample_batch(self, draws: Sequence[Draw]) -> Sequence[Sample | None]:
        if not any(isinstance(draw.logits, DeviceLogits) for draw in draws):
            return super().sample_batch(draws)
        # Many choices draw from one prompt's row, and must not take more memory than a pass does.
        size = self.capacity.batch_logits
        parts = (draws[start : start + size] for start in range(0, len(draws), size))
        return [each for part in parts for each in sample_draws(part)]

    @torch.inference_mode()
    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        rows: NDArray[np.float32] = self._look_up(tokens).float().cpu().numpy()
        return rows

    def close(self) -> None:
        for sequence in range(self.capacity.sequences):
            self.release(sequence)
        self._model = self.vision = None
        if self._device.type != "cpu":
            torch.get_device_module(self._device).empty_cache()

    @abstractmethod
    def _logits(self, feeds: Sequence[Feed]) -> Tensor:
        """The rows that the feeds ask for, in their order."""

    def _inputs(self, feeds: Sequence[Feed]) -> dict[str, Tensor]:
        """The feeds end to end, as a batch of one."""
        if all(feed.embeddings is None for feed in feeds):
            tokens = [token for feed in feeds for token in feed.tokens]
            return {"input_ids": torch.tensor([tokens], device=self._device)}
        rows = [
            self._look_up(feed.tokens)
            if feed.embeddings is None
            else torch.tensor(feed.embeddings, dtype=self._dtype, device=self._device)
            for feed in feeds
        ]
        return {"inputs_embeds": torch.cat(rows)[None]}

    def _look_up(self, tokens: Sequence[int]) -> Tensor:
        table = self._model.get_input_embeddings()
        rows: Tensor = table(torch.tensor([tokens], device=self._device))[0]
        return rows

"""The fast path: every sequence's new tokens go through the model as one row, with no padding.

Only attention looks beyond a token, so only attention is replaced.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gateway import Capacity, Feed, Tokenizer
from gateway_torch.attention import GroupedPass, KernelPass, Pass, current_pass
from gateway_torch.block_table import BlockTable
from gateway_torch.groups import Span
from gateway_torch.kv_cache import KvCache
from gateway_torch.quantization import quantized_bytes
from gateway_torch.runner import TorchRunner


class PackedRunner(TorchRunner):
    way = "in packed batches"

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        capacity: Capacity,
        threads: int,
        like: KvCache | None = None,
    ) -> None:
        super().__init__(model, tokenizer, replace(capacity, can_trim=True, can_save=True), threads)
        self.cache = KvCache(capacity.tokens, like)
        self._pass_type = KernelPass if quantized_bytes(model) else GroupedPass
        self._blocks = BlockTable(capacity.tokens, capacity.sequences)

    def fork(self, source: int, target: int) -> None:
        self._blocks.fork(source, target)

    def trim(self, sequence: int, length: int) -> None:
        self._blocks.trim(sequence, length)

    def release(self, sequence: int) -> None:
        self._blocks.trim(sequence, 0)

    @torch.inference_mode()
    def save(self, sequence: int) -> memoryview:
        blocks = torch.tensor(self._blocks.tables[sequence], device=self._device)
        state = np.empty(self.state_size(sequence), np.uint8).data
        for layer, part in self.cache.parts_of(state):
            part.copy_(layer[blocks])
        return state

    def state_size(self, sequence: int) -> int:
        return len(self._blocks.tables[sequence]) * self.cache.token_bytes

    @torch.inference_mode()
    def restore(self, sequence: int, state: memoryview) -> None:
        self._blocks.extend(sequence, state.nbytes // self.cache.token_bytes)
        blocks = torch.tensor(self._blocks.tables[sequence], device=self._device)
        for layer, part in self.cache.parts_of(state):
            layer.index_copy_(0, blocks, part.to(self._device))

    def close(self) -> None:
        self.cache.layers.clear()
        super().close()

    def _logits(self, feeds: Sequence[Feed]) -> Tensor:
        # Feeds that are alike become neighbours, and so share their calls of attention.
        row = sorted(feeds, key=lambda feed: (len(feed.tokens), feed.position))
        for feed in row:
            self._blocks.extend(feed.sequence, len(feed.tokens))
        spans = [Span(self._blocks.tables[feed.sequence], len(feed.tokens)) for feed in row]
        positions = [feed.position + step for feed in row for step in range(len(feed.tokens))]
        ends = accumulate(len(feed.tokens) for feed in row)
        end_of = {feed.sequence: end for feed, end in zip(row, ends, strict=True)}
        wanted = [end_of[feed.sequence] + back for feed in feeds for back in range(-feed.logits, 0)]
        return self._call(
            self._pass_type(self.cache, spans, self._device),
            self._inputs(row),
            torch.tensor(positions, device=self._device),
            torch.tensor(wanted, dtype=torch.long, device=self._device),
        )

    def _call(
        self, step: Pass, inputs: dict[str, Tensor], positions: Tensor, kept: Tensor | int
    ) -> Tensor:
        """`kept` has the tokens whose logits are wanted, or is 0 for all."""
        entered = current_pass.set(step)
        try:
            output = self._model(
                **inputs,
                position_ids=positions[None],
                # Without a mask, transformers would read the jumps in position its own way.
                attention_mask=torch.ones(1, len(positions), dtype=torch.bool, device=self._device),
                logits_to_keep=kept,
                use_cache=False,
            )
        finally:
            current_pass.reset(entered)
        logits: Tensor = output.logits[0]
        return logits

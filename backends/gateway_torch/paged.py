"""The path for CUDA: attention reads the KV cache in place, and small passes replay a graph.

The host only sends. Nothing here reads a value from the device.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gateway import Capacity, Feed, Tokenizer
from gateway_common.device_sampling import to_device
from gateway_torch import graphs
from gateway_torch.attention import Terms
from gateway_torch.groups import Visibility
from gateway_torch.kv_cache import KvCache
from gateway_torch.packed import PackedRunner
from gateway_torch.paged_attention import paged_attention, prefill_rows

# The columns of a token's row. With the first four, it is also a tile of the kernel's.
SEQUENCE, INDEX, COUNT, POSITION, TOKEN, BLOCK = range(6)
# Keys are split until there are about as many programs as a GPU has multiprocessors.
PROGRAMS, MOST_SPLITS = 128, 8


@dataclass
class PagedPass:
    cache: KvCache
    table: Tensor
    blocks: Tensor
    tiles: Tensor
    tile_tokens: int
    checked_windows: set[int | None]
    depth: int = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
        if (window := terms.visibility.window) not in self.checked_windows:
            _require_causal(terms.visibility, self.table.shape[1], query.device)
            self.checked_windows.add(window)
        if not query.shape[-1] == key.shape[-1] == value.shape[-1]:
            raise NotImplementedError("its keys and values differ in width")
        layer = self.cache.store(self.depth, self.blocks, key, value)
        self.depth += 1
        splits = min(max(PROGRAMS // (len(self.tiles) * key.shape[1]), 1), MOST_SPLITS)
        output: Tensor = paged_attention(
            *(query[0].transpose(0, 1), layer, self.table, self.tiles, self.tile_tokens, splits),
            *(terms.scale, terms.softcap, window, terms.sinks),
        )
        return output[None]


class PagedRunner(PackedRunner):
    way = "with paged attention"

    @torch.inference_mode()
    def __init__(
        self, model: Any, tokenizer: Tokenizer, capacity: Capacity, threads: int, like: KvCache
    ) -> None:
        super().__init__(model, tokenizer, capacity, threads, like)
        # The last row is for padding.
        shape = capacity.sequences + 1, capacity.context_length
        self._table = torch.zeros(shape, dtype=torch.int32, device=self._device)
        self._padding = np.zeros((capacity.batch_logits, 6), np.int64)
        self._padding[:, [SEQUENCE, COUNT, BLOCK]] = capacity.sequences, 1, self.cache.spare
        self._padding[:, INDEX] = range(capacity.batch_logits)
        self._graph_rows = torch.tensor(self._padding, device=self._device)
        heads = model.config.get_text_config(decoder=True).num_attention_heads
        rows = prefill_rows(max(it.shape[-1] for it in like.layers) // 2)
        self._tile = max(rows * min(it.shape[1] for it in like.layers) // heads, 1)
        self._graphs: dict[int, graphs.Step] = {}
        self._checked_windows: set[int | None] = set()

    @torch.inference_mode()
    def record_graphs(self) -> None:
        sizes = graphs.sizes_up_to(self.capacity.batch_logits)
        steps = [partial(self._decode, self._graph_rows[:size]) for size in sizes]
        with self._on_its_device():
            steps[-1]()  # The first pass checks the model's masks, which reads them.
            self._graphs = dict(zip(sizes, graphs.record_all(steps, self._device), strict=True))
        self.way = "with paged attention and CUDA graphs"

    @torch.inference_mode()
    def fork(self, source: int, target: int) -> None:
        super().fork(source, target)
        self._table[target] = self._table[source]

    @torch.inference_mode()
    def restore(self, sequence: int, state: memoryview) -> None:
        super().restore(sequence, state)
        blocks = self._blocks.tables[sequence]
        self._table[sequence, : len(blocks)] = torch.tensor(blocks, device=self._device)

    def close(self) -> None:
        self._graphs.clear()
        super().close()

    def _logits(self, feeds: Sequence[Feed]) -> Tensor:
        rows = self._rows(feeds)
        ends = list(accumulate(len(feed.tokens) for feed in feeds))
        wanted = [
            at for it, end in zip(feeds, ends, strict=True) for at in range(end - it.logits, end)
        ]
        kept = to_device(np.array(wanted, np.int64), self._table)
        size = min((size for size in self._graphs if size >= len(rows)), default=0)
        with self._on_its_device():
            if size and all(feed.embeddings is None and not feed.adapter for feed in feeds):
                padded = np.concatenate((rows, self._padding[len(rows) : size]))
                self._graph_rows[:size].copy_(torch.from_numpy(padded), non_blocking=True)
                return self._graphs[size]().index_select(0, kept)
            tiles = [
                (
                    feed.sequence,
                    end + at,
                    min(-at, self._tile),
                    feed.position + len(feed.tokens) + at,
                )
                for feed, end in zip(feeds, ends, strict=True)
                for at in range(-len(feed.tokens), 0, self._tile)
            ]
            sent = to_device(rows, self._table), to_device(tiles, self._table)
            return self._pass(self._inputs(feeds), *sent, self._tile, kept)

    def _rows(self, feeds: Sequence[Feed]) -> NDArray[np.int64]:
        rows: list[tuple[int, ...]] = []
        for feed in feeds:
            self._blocks.extend(feed.sequence, len(feed.tokens))
            blocks = self._blocks.tables[feed.sequence][feed.position :].tolist()
            for position, entry in enumerate(zip(feed.tokens, blocks, strict=True), feed.position):
                rows.append((feed.sequence, len(rows), 1, position, *entry))
        return np.array(rows, np.int64)

    def _decode(self, rows: Tensor) -> Tensor:
        """Each token is a tile of its own, so that only their number gives the step its shape."""
        return self._pass({"input_ids": rows[None, :, TOKEN].contiguous()}, rows, rows, 1, 0)

    def _pass(
        self, inputs: dict[str, Tensor], rows: Tensor, tiles: Tensor, tile: int, kept: Tensor | int
    ) -> Tensor:
        positions, blocks = rows[:, POSITION].contiguous(), rows[:, BLOCK].contiguous()
        self._table[rows[:, SEQUENCE], positions] = blocks.int()
        step = PagedPass(self.cache, self._table, blocks, tiles, tile, self._checked_windows)
        return self._call(step, inputs, positions, kept)

    def _on_its_device(self) -> AbstractContextManager[object]:
        """Triton and graphs launch on the thread's current GPU."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


def _require_causal(visibility: Visibility, length: int, device: torch.device) -> None:
    """The kernel knows only a sliding window, and a short text would not show another rule."""
    keys = torch.arange(length, device=device).view(1, 1, 1, -1)
    queries = keys[..., [0, length // 2, -1]].mT
    zero, distance = keys.new_zeros(()), queries - keys
    expected = (distance >= 0) & (distance < (visibility.window or length))
    if (visibility.rule(zero, zero, queries, keys) != expected).any():
        raise NotImplementedError("its attention is not plainly causal")

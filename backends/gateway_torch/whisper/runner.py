"""Whisper's decoder. A sequence is a sound, which its forks share, and then the text's tokens."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gateway import Capacity, Feed, Logits, Runner, Tokenizer
from gateway_torch.block_table import BlockTable
from gateway_torch.kv_cache import KvCache
from gateway_torch.quantization import precision_of
from gateway_torch.runner import TOLERANCES
from gateway_torch.threads import prepare_thread
from gateway_torch.whisper.attention import attend, split_heads
from gateway_torch.whisper.encoder import feed_forward, keys_and_values

MOST_ALIGNMENT_HEADS = 32


@dataclass(frozen=True, eq=False)
class Sound:
    length: int
    layers: list[tuple[Tensor, Tensor]]
    """The keys and values that each layer's cross-attention reads."""


class AlignedLogits(Logits):
    def __init__(
        self, values: NDArray[np.float32], align: Callable[[], NDArray[np.float32]]
    ) -> None:
        super().__init__(values)
        self._align = align

    def alignment(self) -> NDArray[np.float32]:
        return self._align()


class WhisperRunner(Runner):
    """A sequence without a sound, such as a negative prompt, is read as by a language model."""

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        capacity: Capacity,
        cache_dtype: torch.dtype,
        threads: int,
    ) -> None:
        self._model, self._cache_dtype, self._threads = model, cache_dtype, threads
        self.tokenizer, self.capacity = tokenizer, capacity
        self.tolerance = TOLERANCES[precision_of(model)]
        self._cache = KvCache(capacity.tokens)
        self._blocks = BlockTable(capacity.tokens, capacity.sequences, is_packed=True)
        self._sounds: list[Sound | None] = [None] * capacity.sequences
        self._alignment_heads = _alignment_heads(model)

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        prepare_thread(self._threads, self._model.device)
        for feed in feeds:
            if feed.embeddings is not None:
                self._sounds[feed.sequence] = self._listen(feed.embeddings)
        texts = [feed for feed in feeds if feed.embeddings is None]
        return self._read(texts) if texts else []

    def fork(self, source: int, target: int) -> None:
        self._blocks.fork(source, target)
        self._sounds[target] = self._sounds[source]

    def can_trim_to(self, sequence: int, length: int) -> bool:
        return not 0 < length < self._sound_length(sequence)

    def trim(self, sequence: int, length: int) -> None:
        self._blocks.trim(sequence, max(length - self._sound_length(sequence), 0))
        if not length:
            self._sounds[sequence] = None

    def release(self, sequence: int) -> None:
        self.trim(sequence, 0)

    def close(self) -> None:
        self._model = self.hearing = None
        self._sounds, self._cache.layers = [], []

    def _sound_length(self, sequence: int) -> int:
        sound = self._sounds[sequence]
        return sound.length if sound else 0

    def _listen(self, rows: NDArray[np.float32]) -> Sound:
        heard = torch.as_tensor(rows, dtype=self._model.dtype, device=self._model.device)
        layers = (layer.encoder_attn for layer in self._model.model.decoder.layers)
        return Sound(len(rows), [keys_and_values(it, heard, self._cache_dtype) for it in layers])

    def _read(self, feeds: list[Feed]) -> list[Logits]:
        """The tokens of one sound lie together, so that its beams read it in one call."""
        by_sound = defaultdict[Sound | None, list[Feed]](list)
        for feed in feeds:
            self._blocks.extend(feed.sequence, len(feed.tokens))
            by_sound[self._sounds[feed.sequence]].append(feed)
        ordered = [feed for group in by_sound.values() for feed in group]
        sizes = {sound: sum(len(it.tokens) for it in group) for sound, group in by_sound.items()}
        hidden, queries = self._decode(ordered, sizes)
        ends = accumulate(len(feed.tokens) for feed in ordered)
        end_of = {feed.sequence: end for feed, end in zip(ordered, ends, strict=True)}
        wanted = [
            (end_of[feed.sequence] - back, self._sounds[feed.sequence])
            for feed in feeds
            for back in range(feed.logits, 0, -1)
        ]
        if not wanted:
            return []
        normed = self._model.model.decoder.layer_norm(hidden[[at for at, _ in wanted]])
        rows = self._model.proj_out(normed).float().cpu().numpy()
        return [
            AlignedLogits(row, partial(self._align, queries, at, sound)) if sound else Logits(row)
            for row, (at, sound) in zip(rows, wanted, strict=True)
        ]

    def _decode(
        self, feeds: list[Feed], sizes: dict[Sound | None, int]
    ) -> tuple[Tensor, list[Tensor]]:
        """The last hidden rows, and each layer's queries of the sound."""
        decoder, device = self._model.model.decoder, self._model.device
        positions, written, cells, mask = (it.to(device) for it in self._layout(feeds))
        tokens = torch.tensor([token for feed in feeds for token in feed.tokens], device=device)
        table = decoder.embed_positions.weight
        # Only a sequence without a sound has room to pass the last position.
        hidden = decoder.embed_tokens(tokens) + table[positions.clamp(max=len(table) - 1)]
        queries = []
        for depth, layer in enumerate(decoder.layers):
            own, normed = layer.self_attn, layer.self_attn_layer_norm(hidden)
            key, value = keys_and_values(own, normed, self._cache_dtype)
            cached = self._cache.store(depth, written, key[None], value[None])
            keys, values = cached.transpose(0, 1).chunk(2, -1)
            hidden += own.out_proj(
                attend(split_heads(own.q_proj(normed), own), keys, values, cells, mask)
            )

            cross = layer.encoder_attn
            queries.append(split_heads(cross.q_proj(layer.encoder_attn_layer_norm(hidden)), cross))
            parts = zip(sizes, queries[-1].split_with_sizes([*sizes.values()], 1), strict=True)
            heard = [
                attend(part, *sound.layers[depth])
                if sound
                else hidden.new_zeros(part.shape[1], hidden.shape[1])
                for sound, part in parts
            ]
            hidden += cross.out_proj(torch.cat(heard))
            hidden += feed_forward(layer, hidden)
        return hidden, queries

    def _layout(self, feeds: list[Feed]) -> list[Tensor]:
        """For each token: its position, its block, the blocks that it reads, and their mask."""
        tables = [self._blocks.tables[feed.sequence] for feed in feeds]
        positions = np.concatenate(
            [
                np.arange(len(it) - len(feed.tokens), len(it))
                for feed, it in zip(feeds, tables, strict=True)
            ]
        )
        padded = np.zeros((len(feeds), positions.max() + 1), np.int32)
        for row, table in zip(padded, tables, strict=True):
            row[:], row[: len(table)] = table[0], table  # An unused block may hold a NaN.
        cells = padded.repeat([len(feed.tokens) for feed in feeds], 0)
        written = cells[np.arange(len(cells)), positions].astype(np.int64)
        is_seen = np.arange(cells.shape[1]) <= positions[:, None]
        mask = np.where(is_seen, np.float16(0), np.float16(-np.inf))
        return list(map(torch.from_numpy, (positions, written, cells, mask)))

    @torch.inference_mode()
    def _align(self, queries: list[Tensor], at: int, sound: Sound) -> NDArray[np.float32]:
        scores = []
        for depth, head in self._alignment_heads:
            keys, query = sound.layers[depth][0][head], queries[depth][head, at]
            scores.append((keys @ query.to(keys.dtype)).float() * len(query) ** -0.5)
        return torch.stack(scores).cpu().numpy()


def _alignment_heads(model: Any) -> list[tuple[int, int]]:
    """Those that follow the sound in time. Where none are named, some of the later layers'."""
    layers, heads = model.config.decoder_layers, model.config.decoder_attention_heads
    named = getattr(model.generation_config, "alignment_heads", None) or ()
    if usable := [(depth, head) for depth, head in named if depth < layers and head < heads]:
        return usable
    later = [(depth, head) for depth in range(layers // 2, layers) for head in range(heads)]
    return later[:: -(-len(later) // MOST_ALIGNMENT_HEADS)]

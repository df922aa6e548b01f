"""A runner on mlx-lm's models and caches. Each sequence has a cache for each layer."""

import copy
import io
from collections.abc import Sequence
from typing import Any, TypeAlias

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import cache as caches

from gateway import Draw, Feed, Logits, Runner, Sample, Tokenizer
from gateway_common.passes import decoding_together
from gateway_mlx.sampling import MlxLogits, sample_draws

Layers: TypeAlias = list[Any]


class StateFile(io.BytesIO):
    name = "state.safetensors"  # MLX tells the format by it.


class MlxRunner(Runner):
    def __init__(self, model: Any, tokenizer: Tokenizer) -> None:
        self._model, self.tokenizer = model, tokenizer
        fresh = caches.make_prompt_cache(model)
        self._is_plain = [type(layer) is caches.KVCache for layer in fresh]
        self.can_trim = all(self._is_plain)
        self._merges = all(hasattr(layer, "merge") for layer in fresh)
        self._alone: dict[int, Layers] = {}
        # Merging copies the caches, so sequences stay merged while they decode together.
        self._merged: dict[tuple[int, ...], Layers] = {}

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        rows: dict[int, mx.array] = {}
        for group in decoding_together(feeds) if self._merges else ():
            sequences = tuple(feed.sequence for feed in group)
            if sequences not in self._merged:
                own = [self._layers(sequence) for sequence in sequences]
                self._merged[sequences] = [it[0].merge(list(it)) for it in zip(*own, strict=True)]
                for sequence in sequences:
                    del self._alone[sequence]
            tokens = mx.array([list(feed.tokens) for feed in group])
            logits = self._model(tokens, cache=self._merged[sequences])
            rows |= {feed.sequence: logits[at, : feed.logits] for at, feed in enumerate(group)}
        rows |= {feed.sequence: self._feed(feed) for feed in feeds if feed.sequence not in rows}
        width = len(self.tokenizer.pieces)
        wanted = (rows[feed.sequence][at] for feed in feeds for at in range(feed.logits))
        found = [row[:width].astype(mx.float32) for row in wanted]
        fed = [self._alone[feed.sequence] for feed in feeds if feed.sequence in self._alone]
        mx.async_eval(
            found, _arrays([it for layers in (*fed, *self._merged.values()) for it in layers])
        )
        return list(map(MlxLogits, found))

    def sample_batch(self, draws: Sequence[Draw]) -> Sequence[Sample | None]:
        return sample_draws(draws)

    def fork(self, source: int, target: int) -> None:
        """The arrays are shared until one of the two is fed."""
        self._alone[target] = copy.deepcopy(self._layers(source))

    def trim(self, sequence: int, length: int) -> None:
        for layer, is_plain in zip(self._layers(sequence), self._is_plain, strict=True):
            if is_plain:
                layer.trim(layer.offset - length)

    def release(self, sequence: int) -> None:
        self._separate(sequence)
        self._alone.pop(sequence, None)

    def save(self, sequence: int) -> memoryview:
        return _packed(self._compact(sequence))

    def state_size(self, sequence: int) -> int:
        return sum(each.nbytes for each in _arrays(self._compact(sequence)))

    def restore(self, sequence: int, state: memoryview) -> None:
        self._alone[sequence] = _unpacked(state)

    def checkpoint(self, sequence: int) -> memoryview:
        pairs = zip(self._layers(sequence), self._is_plain, strict=True)
        return _packed([layer for layer, is_plain in pairs if not is_plain])

    def roll_back(self, sequence: int, length: int, checkpoint: memoryview) -> None:
        self.trim(sequence, length)
        earlier, pairs = (
            iter(_unpacked(checkpoint)),
            zip(self._layers(sequence), self._is_plain, strict=True),
        )
        self._alone[sequence] = [layer if is_plain else next(earlier) for layer, is_plain in pairs]

    def close(self) -> None:
        self._model, self._alone, self._merged = None, {}, {}
        mx.clear_cache()

    def _feed(self, feed: Feed) -> mx.array:
        """MLX is lazy, so rows that nobody wants cost nothing, if they come from another call."""
        layers, unscored = self._layers(feed.sequence), len(feed.tokens) - feed.logits
        for tokens in filter(None, (feed.tokens[:unscored], feed.tokens[unscored:])):
            logits: mx.array = self._model(mx.array([list(tokens)]), cache=layers)
        return logits[0]

    def _layers(self, sequence: int) -> Layers:
        self._separate(sequence)
        if sequence not in self._alone:
            self._alone[sequence] = caches.make_prompt_cache(self._model)
        return self._alone[sequence]

    def _separate(self, sequence: int) -> None:
        for sequences in [each for each in self._merged if sequence in each]:
            merged = self._merged.pop(sequences)
            for at, each in enumerate(sequences):
                self._alone[each] = [layer.extract(at) for layer in merged]
                mx.async_eval(_arrays(self._alone[each]))

    def _compact(self, sequence: int) -> Layers:
        """Without the room that a cache keeps to grow into."""
        layers = list(map(copy.copy, self._layers(sequence)))
        for layer, is_plain in zip(layers, self._is_plain, strict=True):
            if is_plain:
                layer.keys, layer.values = layer.keys_and_values()
        return layers


def _arrays(layers: Layers) -> list[mx.array]:
    leaves: Any = tree_flatten([layer.state for layer in layers])
    return [leaf for _, leaf in leaves if isinstance(leaf, mx.array)]


def _packed(layers: Layers) -> memoryview:
    file: Any = StateFile()
    caches.save_prompt_cache(file, layers)
    return memoryview(file.getbuffer())


def _unpacked(state: memoryview) -> Layers:
    layers: Layers = caches.load_prompt_cache(StateFile(state))
    mx.eval(_arrays(layers))
    return layers

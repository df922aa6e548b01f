"""The keys and values of every layer, and how many tokens of them a GPU has room for."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from gateway import Capacity, SettingError


class KvCache:
    """Each layer is (blocks, heads, key and value). A spare block takes the writes of padding."""

    def __init__(self, blocks: int, like: "KvCache | None" = None) -> None:
        """Without one to be `like`, it learns its layers from the first pass."""
        self.spare = blocks
        try:
            self.layers: list[Tensor] = [self._layer(it) for it in like.layers] if like else []
        except RuntimeError as error:
            size = f"{like.token_bytes * blocks / 1e9:.1f} GB" if like else ""
            problem = f"there is no room for a KV cache of {blocks} tokens, which takes {size}."
            raise SettingError(("options", "cache_tokens"), problem) from error

    @property
    def token_bytes(self) -> int:
        return sum(layer[0].nbytes for layer in self.layers)

    def store(self, depth: int, blocks: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Writes the new entries, and returns the layer."""
        entries = torch.cat((key, value), -1)[0].transpose(0, 1)
        if depth == len(self.layers):
            self.layers.append(self._layer(entries))
        return self.layers[depth].index_copy_(0, blocks, entries)

    def parts_of(self, state: memoryview) -> Iterator[tuple[Tensor, Tensor]]:
        """Each layer, and a view of its entries in a sequence's saved state."""
        tokens = state.nbytes // self.token_bytes
        sizes = [tokens * layer[0].nbytes for layer in self.layers]
        parts = torch.frombuffer(state, dtype=torch.uint8).split_with_sizes(sizes)
        for layer, part in zip(self.layers, parts, strict=True):
            yield layer, part.view(layer.dtype).view(tokens, *layer.shape[1:])

    def _layer(self, like: Tensor) -> Tensor:
        return like.new_empty((self.spare + 1, *like.shape[1:]))


def grown_to_fit(capacity: Capacity, like: KvCache, share: float) -> Capacity:
    """With a cache of this share of free memory, if that is more, and if sequences can fill it."""
    fitting = int(free_bytes(like.layers[0].device) * share) // like.token_bytes
    most = min(capacity.sequences * capacity.context_length, 2**31 - 2)
    return replace(capacity, tokens=max(min(fitting, most), capacity.tokens))


def free_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]

"""Several sequences' caches as one batch, for a hybrid whose states transformers keeps."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

# By name, since transformers 4 lacks most. A window or a quantised cache counts its own tokens.
LAYERS = (
    "DynamicLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "DummyLayer",
)
BY_TOKEN = ("keys", "values")


def can_stack(cache: Any) -> bool:
    layers = getattr(cache, "layers", ())
    return bool(layers) and all(type(layer).__name__ in LAYERS for layer in layers)


def stack(caches: Sequence[Any]) -> Any:
    """Keys and values are padded on the left."""
    stacked = copy.copy(caches[0])
    stacked.layers = [copy.copy(layer) for layer in stacked.layers]
    for at, layer in enumerate(stacked.layers):
        for name in vars(layer):
            setattr(layer, name, _joined([getattr(it.layers[at], name) for it in caches], name))
    return stacked


def unstack(stacked: Any, caches: Sequence[Any], lengths: Sequence[int]) -> None:
    """Gives each cache its own part again, which has that many tokens."""
    for index, (cache, length) in enumerate(zip(caches, lengths, strict=True)):
        for own, layer in zip(cache.layers, stacked.layers, strict=True):
            for name, value in vars(layer).items():
                setattr(own, name, _part(value, name, index, length))


def _joined(values: list[Any], name: str) -> Any:
    if isinstance(first := values[0], dict):
        return {key: _joined([it[key] for it in values], name) for key in first}
    if not isinstance(first, Tensor) or not first.numel():
        return first
    if not first.dim():  # A count of tokens.
        return torch.stack(values).max()
    if name in BY_TOKEN:
        longest = max(it.shape[-2] for it in values)
        values = [pad(it, (0, 0, longest - it.shape[-2], 0)) for it in values]
    return torch.cat(values)


def _part(value: Any, name: str, index: int, length: int) -> Any:
    if isinstance(value, dict):
        return {key: _part(it, name, index, length) for key, it in value.items()}
    if not isinstance(value, Tensor) or not value.numel():
        return value
    if not value.dim():
        return torch.full_like(value, length) if value else value.clone()
    own = value[index : index + 1]
    # A view would keep the whole batch alive.
    return (own[..., -length:, :] if name in BY_TOKEN else own).clone()

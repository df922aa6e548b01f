"""The attention that transformers' layers call on the packed path, over the runner's own cache."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from gateway_kernels.choice import attention_for
from gateway_torch.groups import Group, Span, Visibility, plan_groups
from gateway_torch.kv_cache import KvCache
from gateway_torch.quantization import run_on_torchs_threads

IMPLEMENTATION = "gateway_packed"
# From this much cache in one layer, copying a sequence costs more than a call of its own.
LONG_BYTES = {"cpu": 2**19}
LONG_BYTES_ON_A_GPU = 2**25
# Terms that some models hand to attention, and that are not applied here.
UNSUPPORTED = ("position_bias", "indices", "block_indices", "sinks")


class Terms(NamedTuple):
    """What a layer adds to plain attention."""

    visibility: Visibility
    scale: float
    softcap: float | None
    sinks: Tensor | None


class Pass(Protocol):
    """One forward pass. It knows the layers by their turn."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
        """From (1, heads, the batch's tokens, width) each, to (1, tokens, heads, width)."""


current_pass: ContextVar[Pass] = ContextVar("current_pass")


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name in UNSUPPORTED:
        if others.get(name) is not None:
            raise NotImplementedError(f"its attention takes {name}")
    terms = Terms(attention_mask, scaling or query.shape[-1] ** -0.5, softcap, s_aux)
    return current_pass.get().attend(query, key, value, terms), None


class GroupedPass:
    """Attention in plain torch, which any device has: one call for each group of sequences."""

    def __init__(self, cache: KvCache, spans: Sequence[Span], device: torch.device) -> None:
        self._cache = cache
        self._spans = spans
        written = np.concatenate([span.blocks[-span.count :] for span in spans])
        self._written = torch.as_tensor(written, device=device)
        self._groups: dict[Visibility, list[Group]] = {}
        self._depth = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, terms: Terms) -> Tensor:
        cache = self._store(key, value)
        (_, heads, _, width), outputs, start = query.shape, [], 0
        for group in self._groups_for(terms.visibility, cache):
            count = group.sequences * group.queries
            queries = query.narrow(2, start, count).view(heads, -1, group.queries, width)
            start += count
            output = self._attend_group(queries.transpose(0, 1), cache, group, terms)
            outputs.append(output.reshape(1, count, heads, -1))
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

    def _store(self, key: Tensor, value: Tensor) -> Tensor:
        self._depth += 1
        return self._cache.store(self._depth - 1, self._written, key, value)

    def _attend_group(self, queries: Tensor, cache: Tensor, group: Group, terms: Terms) -> Tensor:
        """From (sequences, heads, tokens, width) to (sequences, tokens, heads, width)."""
        _, scale, softcap, sinks = terms
        pieces = [cache[None, run] for run in group.runs]
        if len(group.gathered):
            copied = cache.index_select(0, group.gathered)
            pieces.append(copied.view(group.sequences, -1, *cache.shape[1:]))
        by_head = (piece.transpose(1, 2).to(queries.dtype) for piece in pieces)
        pairs = [piece.tensor_split([queries.shape[-1]], -1) for piece in by_head]
        if len(pairs) == 1 and softcap is None and sinks is None:
            [(keys, values)] = pairs
            return _fused(queries, keys, values, group.mask, scale).transpose(1, 2)
        return _by_hand(queries, pairs, group.mask, scale, softcap, sinks).transpose(1, 2)

    def _groups_for(self, visibility: Visibility, cache: Tensor) -> list[Group]:
        if visibility not in self._groups:
            long = LONG_BYTES.get(cache.device.type, LONG_BYTES_ON_A_GPU) // cache[0].nbytes
            self._groups[visibility] = list(
                plan_groups(self._spans, visibility, long, cache.device)
            )
        return self._groups[visibility]


class KernelPass(GroupedPass):
    """For a quantised model on a CPU. The kernels read a cache of float16 in place."""

    def _store(self, key: Tensor, value: Tensor) -> Tensor:
        return super()._store(key.half(), value.half())

    def _attend_group(self, queries: Tensor, cache: Tensor, group: Group, terms: Terms) -> Tensor:
        sequences, heads, tokens, width = queries.shape
        keys, values = cache.transpose(0, 1).tensor_split([width], -1)
        cells, mask = group.cells_and_mask
        kernel = attention_for(
            tokens,
            key_width=width,
            value_width=values.shape[-1],
            group=heads // len(keys),
            scale=float(terms.scale),
            softcap=terms.softcap or 0.0,
            has_mask=mask is not None,
            has_sinks=terms.sinks is not None,
            has_cells=True,
        )
        if not kernel or queries.stride(-1) != 1:
            return super()._attend_group(queries, cache, group, terms)
        output = queries.new_empty(sequences, tokens, heads, values.shape[-1])
        run_on_torchs_threads(kernel, output, queries, keys, values, mask, terms.sinks, cells)
        return output


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    sequences, heads, count, width = query.shape
    if count > 1 and query.is_cpu:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    # Heads that share a key head become further queries of it, so that its cache is read once.
    # CUDA's fused kernels need that too: they take a mask or grouped heads, and not both.
    folded = query.reshape(sequences, key.shape[1], -1, width)
    if mask is not None and count > 1:
        mask = mask.repeat(1, 1, heads // key.shape[1], 1)
    output = scaled_dot_product_attention(folded, key, value, mask, scale=scale)
    return output.reshape(sequences, heads, count, -1)


def _by_hand(
    query: Tensor,
    pairs: Sequence[Sequence[Tensor]],
    mask: Tensor | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """For keys that lie in several pieces, and for the terms that the fused kernel lacks."""
    sequences, heads, count, width = query.shape
    folded = (query * scale).reshape(sequences, pairs[0][0].shape[1], -1, width)
    scores = torch.cat([folded @ key.mT for key, _ in pairs], -1).view(sequences, heads, count, -1)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores = scores.where(mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.view(-1, 1, 1).expand(sequences, -1, count, 1)), -1)
    weights = scores.softmax(-1, torch.float32).to(query.dtype).view(*folded.shape[:-1], -1)
    ends = list(accumulate(value.shape[2] for _, value in pairs))
    shares = weights.tensor_split(ends, -1)  # The last is the sinks', or empty.
    parts = (share @ value for share, (_, value) in zip(shares, pairs, strict=False))
    return reduce(torch.add, parts).view(sequences, heads, count, -1)


def _describe_mask(mask_function: Any, local_size: int | None = None, **_: object) -> Visibility:
    """Hands on the rule itself. A mask over the packed row would have the wrong positions."""
    return Visibility(mask_function, local_size)


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, _describe_mask)

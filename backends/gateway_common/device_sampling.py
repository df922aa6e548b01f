"""Samples a batch where its logits lie. The host waits once, for the tokens and their logprobs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gateway import Draw, Sample


def sample_rows(logits: Tensor, draws: Sequence[Draw]) -> list[Sample | None]:
    """`logits` has a float32 row for each draw."""
    scores = _adjusted(logits, draws)
    peaks, tokens = scores.max(-1)
    if indexes := [index for index, draw in enumerate(draws) if not draw.is_greedy]:
        rows = to_device(indexes, logits)
        gaps = scores[rows] - peaks[rows, None]
        tokens = tokens.index_put((rows,), _random_tokens(gaps, [draws[at] for at in indexes]))
    columns = [peaks[:, None], tokens[:, None]]
    counts = [draw.logprobs for draw in draws if draw.logprobs is not None]
    if counts:
        logprobs = logits.log_softmax(-1)
        top = logprobs.topk(min(max(counts), logits.shape[1]))
        columns += [logprobs.gather(1, tokens[:, None]), top.indices, top.values]
    # float32 holds every id exactly, so one transfer takes them all.
    table = torch.cat([column.float() for column in columns], 1).tolist()
    return [_read(row, draw.logprobs) for row, draw in zip(table, draws, strict=True)]


def to_device(values: Sequence[Any] | NDArray[Any], beside: Tensor) -> Tensor:
    return torch.tensor(values).to(beside.device, non_blocking=beside.is_cuda)


def damp(logits: Tensor, factors: Tensor | float) -> Tensor:
    return torch.where(logits > 0, logits / factors, logits * factors)


def _adjusted(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """After the penalties and the bitmasks. Each kind of edit is one operation for all rows."""
    penalties = {index: draw.penalties for index, draw in enumerate(draws) if draw.penalties}
    masks = {index: draw.bitmask for index, draw in enumerate(draws) if draw.bitmask is not None}
    scores = logits.clone() if penalties or masks else logits
    flat = scores.view(-1)
    if edits := {index: each.bias for index, each in penalties.items() if each.bias}:
        flat.index_add_(0, *_flatten(edits, scores))
    if seen := {index: each.repetition for index, each in penalties.items() if each.repetition}:
        places, factors = _flatten(seen, scores)
        flat[places] = damp(flat[places], factors)
    if edits := {index: each.offsets for index, each in penalties.items() if each.offsets}:
        flat.index_add_(0, *_flatten(edits, scores))
    if masks:
        rows, packed = to_device([*masks], scores), to_device(np.stack([*masks.values()]), scores)
        shifts = torch.arange(8, dtype=torch.uint8, device=scores.device)
        allowed = (packed[..., None] >> shifts & 1).flatten(1)[:, : scores.shape[1]]
        scores[rows] = scores[rows].masked_fill(allowed == 0, -math.inf)
    return scores


def _flatten(edits: dict[int, Any], scores: Tensor) -> tuple[Tensor, Tensor]:
    """From each row's tokens and values, to places in the whole batch and their values."""
    places = [row * scores.shape[1] + tokens.astype(np.int64) for row, (tokens, _) in edits.items()]
    values = [np.broadcast_to(np.float32(value), len(tokens)) for tokens, value in edits.values()]
    return to_device(np.concatenate(places), scores), to_device(np.concatenate(values), scores)


def _random_tokens(gaps: Tensor, draws: Sequence[Draw]) -> Tensor:
    """`gaps` are logits whose largest in each row is 0."""
    size = gaps.shape[1]
    temperatures = to_device([[float(draw.sampling.temperature)] for draw in draws], gaps)
    weights = _filtered((gaps / temperatures).exp(), draws)
    noise = zip(*(draw.noise(size) for draw in draws), strict=True)
    for_blocks, for_tokens = (to_device(np.array(each, np.float32), gaps) for each in noise)
    width = for_tokens.shape[1]
    blocks = torch.nn.functional.pad(weights, (0, -size % width)).view(len(draws), -1, width)
    block = (blocks.sum(2) / for_blocks).argmax(1)
    chosen = blocks[torch.arange(len(draws), device=gaps.device), block]
    # A row that is not made of numbers must still give an id that can be looked up.
    return (block * width + (chosen / for_tokens).argmax(1)).clamp(max=size - 1)


def _filtered(weights: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Zeroes what the filters drop, in transformers' order. Each row's largest weight is 1."""
    size, samplings = weights.shape[1], [draw.sampling for draw in draws]
    cutoffs = to_device([[float(each.min_p)] for each in samplings], weights)
    counts = [each.top_k if 0 < each.top_k < size else size for each in samplings]
    ranks = {at: n for at, n in enumerate(counts) if n < size or samplings[at].top_p < 1}
    if ranks:
        rows = to_device([*ranks], weights)
        last = to_device([[count - 1] for count in ranks.values()], weights)
        shares = to_device([[float(samplings[at].top_p)] for at in ranks], weights)
        ranked = weights[rows].topk(max(ranks.values())).values
        sums = ranked.cumsum(1)
        nucleus = (sums < shares * sums.gather(1, last)).sum(1, keepdim=True)
        least = ranked.gather(1, torch.where(shares < 1, nucleus.minimum(last), last))
        cutoffs[rows] = cutoffs[rows].maximum(least)
    return weights * (weights >= cutoffs)


def _read(row: list[float], count: int | None) -> Sample | None:
    peak, token, *scores = row
    if not math.isfinite(peak):
        return None
    if count is None:
        return Sample(int(token))
    logprob, *top = scores
    if math.isnan(logprob):
        return None
    pairs = zip(map(int, top[: len(top) // 2]), top[len(top) // 2 :], strict=True)
    return Sample(int(token), logprob, sorted(pairs, key=lambda it: (-it[1], it[0]))[:count])

"""Causal attention that reads the KV cache in place, as one Triton kernel.

torch's own paged attention needs pages of many tokens, and forks here share single ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

NO_WINDOW = 2**30


@triton.jit  # type: ignore[untyped-decorator]
def kernel(  # type: ignore[no-untyped-def]
    queries, cache, table, tiles, outputs, log_totals,
    scale, softcap, window, table_stride, tile_stride,
    heads: tl.constexpr, kv_heads: tl.constexpr, width: tl.constexpr, has_softcap: tl.constexpr,
    tile_rows: tl.constexpr, tile_keys: tl.constexpr, tile_width: tl.constexpr,
):  # fmt: skip
    # A program has one tile's queries, for all heads that share a key head, and a split of keys.
    tile, kv_head = tiles + tl.program_id(0) * tile_stride, tl.program_id(1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    sequence, first = tl.load(tile), tl.load(tile + 1)
    count, position = tl.load(tile + 2).to(tl.int32), tl.load(tile + 3).to(tl.int32)
    group: tl.constexpr = heads // kv_heads
    rows, columns = tl.arange(0, tile_rows), tl.arange(0, tile_width)[None, :]
    steps = rows // group
    places = (first + steps) * heads + kv_head * group + rows % group
    is_query = (steps < count)[:, None] & (columns < width)
    query = tl.load(queries + places[:, None] * width + columns, is_query, 0.0)

    oldest = tl.maximum(position - window + 1, 0)
    share = tl.cdiv(tl.cdiv(position + count - oldest, splits), tile_keys) * tile_keys
    start = oldest + split * share
    end = tl.minimum(start + share, position + count)
    peak = tl.full([tile_rows], -1e30, tl.float32)
    total = tl.zeros([tile_rows], tl.float32)
    output = tl.zeros([tile_rows, tile_width], tl.float32)
    for offset in range(start, end, tile_keys):
        keys = offset + tl.arange(0, tile_keys)
        blocks = tl.load(table + sequence * table_stride + keys, keys < end, 0).to(tl.int64)
        entries = cache + (blocks[:, None] * kv_heads + kv_head) * 2 * width + columns
        is_entry = (keys < end)[:, None] & (columns < width)
        key, value = tl.load(entries, is_entry, 0.0), tl.load(entries + width, is_entry, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if has_softcap:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        distance = (position + steps)[:, None] - keys[None, :]
        is_seen = (distance >= 0) & (distance < window) & (keys < end)[None, :]
        scores = tl.where(is_seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        weighted = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        output = output * decay[:, None] + weighted
        total, peak = total * decay + tl.sum(weights, 1), higher

    total = tl.maximum(total, 1e-30)  # A split may have no keys.
    places = places * splits + split
    tl.store(outputs + places[:, None] * width + columns, output / total[:, None], is_query)
    tl.store(log_totals + places, peak + tl.log(total), steps < count)


def prefill_rows(width: int) -> int:
    """Of a tile: its tokens, times the heads that share a key head. It must fit shared memory."""
    return 64 if width <= 256 else 16


def constants(heads: int, kv_heads: int, width: int, tile_tokens: int) -> dict[str, int]:
    def side(size: int) -> int:
        return max(1 << (size - 1).bit_length(), 16)  # What `tl.dot` needs.

    return {
        "heads": heads,
        "kv_heads": kv_heads,
        "width": width,
        "tile_width": side(width),
        "tile_rows": side(tile_tokens * heads // kv_heads),
        "tile_keys": 64 if width <= 128 else 32 if width <= 256 else 16,
    }


@torch.library.custom_op("gateway::paged_attention", mutates_args=())
def paged_attention(
    queries: Tensor,
    cache: Tensor,
    table: Tensor,
    tiles: Tensor,
    tile_tokens: int,
    splits: int,
    scale: float,
    softcap: float | None,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    """`queries` and the result are (tokens, heads, width). `table` has each sequence's blocks.

    A tile is up to `tile_tokens` queries of one sequence. Its row in `tiles` begins with that
    sequence, the first query's index, their count, and the first one's position.
    """
    (tokens, heads, width), kv_heads = queries.shape, cache.shape[1]
    outputs = queries.new_empty((tokens, heads, splits, width))
    log_totals = queries.new_empty((tokens, heads, splits), dtype=torch.float32)
    kernel[len(tiles), kv_heads, splits](
        *(queries.contiguous(), cache, table, tiles, outputs, log_totals),
        *(scale, softcap or 0.0, window or NO_WINDOW, table.stride(0), tiles.stride(0)),
        **constants(heads, kv_heads, width, tile_tokens),
        has_softcap=softcap is not None,
        num_stages=2,
    )
    if splits == 1 and sinks is None:
        return outputs.view(tokens, heads, width)
    if sinks is not None:  # A sink is one more split, with no value.
        log_totals = torch.cat((log_totals, sinks.view(1, -1, 1).expand(tokens, -1, 1)), 2)
    return (outputs * log_totals.softmax(2)[..., :splits, None]).sum(2).to(queries.dtype)

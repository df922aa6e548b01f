"""Attention for Whisper's layers: on the CPU kernels if it is quantised, and otherwise in torch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from gateway_kernels.choice import attention_for
from gateway_torch.quantization import run_on_torchs_threads


def split_heads(rows: Tensor, layer: Any) -> Tensor:
    """From (tokens, width) to (heads, tokens, a head's width)."""
    return rows.view(len(rows), layer.num_heads, -1).transpose(0, 1)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cells: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Each is (heads, tokens, width), and the result is (tokens, the heads' widths together).

    With `cells`, each query reads only its row of those, and adds its row of `mask` to the scores.
    Keys of another type than the queries are float16, which the kernels read.
    """
    heads, count, width = queries.shape
    is_sparse = cells is not None
    shape = {"key_width": width, "value_width": width, "group": 1, "scale": width**-0.5}
    if keys.dtype != queries.dtype and (
        kernel := attention_for(
            1 if is_sparse else count, **shape, has_mask=is_sparse, has_cells=is_sparse
        )
    ):
        # Where each query has its own cells, it is a sequence of its own.
        queries = queries.transpose(0, 1)[:, :, None] if is_sparse else queries[None]
        mask = None if mask is None else mask[:, None, None]
        output = queries.new_empty(len(queries), queries.shape[2], heads, width)
        run_on_torchs_threads(kernel, output, queries, keys, values, mask, None, cells)
        return output.view(count, -1)
    if cells is not None and mask is not None:
        # All read the union of the cells. A copy for each query would grow with the square.
        used, places = torch.unique(cells, return_inverse=True)
        hidden = queries.new_full((count, len(used)), -torch.inf)
        mask = hidden.scatter_reduce(1, places, mask.to(queries.dtype), "amax")
        keys, values = keys[:, used], values[:, used]
    keys, values = (it[None].to(queries.dtype) for it in (keys, values))
    output = scaled_dot_product_attention(queries[None], keys, values, mask)
    return output.transpose(1, 2).reshape(count, -1)

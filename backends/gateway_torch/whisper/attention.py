"""Attention for Whisper's layers: on the CPU kernels if it is quantised, and otherwise in torch."""

from typing import Any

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
    queries = queries[None] if cells is None else queries.transpose(0, 1)[:, :, None]
    mask = None if mask is None else mask[:, None, None]
    kernel = None
    if keys.dtype != queries.dtype:
        shape = {"key_width": width, "value_width": width, "group": 1, "scale": width**-0.5}
        is_sparse = cells is not None
        kernel = attention_for(queries.shape[2], **shape, has_mask=is_sparse, has_cells=is_sparse)
    if kernel:
        output = queries.new_empty(len(queries), queries.shape[2], heads, width)
        run_on_torchs_threads(kernel, output, queries, keys, values, mask, None, cells)
        return output.view(count, -1)
    keys, values = (
        (it[None] if cells is None else it[:, cells].transpose(0, 1)).to(queries.dtype)
        for it in (keys, values)
    )
    mask = None if mask is None else mask.to(queries.dtype)
    output = scaled_dot_product_attention(queries, keys, values, mask)
    return output.transpose(1, 2).reshape(count, -1)

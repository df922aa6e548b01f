"""Picks the kernel for a call of attention."""

from typing import Any

from gateway_kernels.attention import Attention
from gateway_kernels.decode_attention import DecodeAttention
from gateway_kernels.isa import best_isa
from gateway_kernels.prefill_attention import WIDTH_STEP, PrefillAttention, tile_shape

WIDEST_HEAD = 1024  # A task's queries, keys and values lie on a thread's stack.


def attention_for(tokens: int, **fields: Any) -> Attention | None:
    """For so many tokens of each sequence, and these fields of `Attention`."""
    isa, widths = best_isa(), (fields["key_width"], fields["value_width"])
    fills_a_tile = tokens * fields["group"] >= tile_shape(isa)[0] * isa.lanes
    kind, step = (PrefillAttention, WIDTH_STEP) if fills_a_tile else (DecodeAttention, isa.lanes)
    if any(width % step or width > WIDEST_HEAD for width in widths):
        return None
    return kind(isa, **fields)

"""Which kernel computes a node of ggml's. One that is not fully understood has none."""

import struct

from gateway_kernels.attention import Attention
from gateway_kernels.calls import Kernel
from gateway_kernels.choice import attention_for
from gateway_kernels.formats import FORMATS, Format
from gateway_kernels.isa import best_isa
from gateway_kernels.matmul import Matmul
from gateway_llama_cpp.accelerator import ggml
from gateway_llama_cpp.accelerator.callback import WORKSPACE_BYTES
from gateway_llama_cpp.accelerator.ggml import Tensor

SMALLEST_WEIGHT = 2**16
NARROWEST_HEAD = 32


def kernel_for(node: Tensor, threads: int) -> Kernel | None:
    kernel = _attention(node) if node.op == ggml.FLASH_ATTN_EXT else _matmul(node)
    tensors = [node, *filter(None, map(node.source, range(ggml.SOURCES)))]
    shapes = [each.ne[::-1] for each in tensors]
    if not kernel or not all(map(all, shapes)) or not _holds(node, ggml.F32):
        return None
    return kernel if kernel.workspace_bytes(shapes, threads) <= WORKSPACE_BYTES else None


def format_of(kind: int) -> Format | None:
    form = FORMATS.get(ggml.type_name(kind).decode())
    sizes = ggml.block_size(kind), ggml.type_size(kind)
    return form if form and sizes[0] * form.block_bytes == sizes[1] * form.block_values else None


def rows_of(node: Tensor) -> int:
    """How many a product multiplies by each matrix that it reads."""
    return int(max(node.ne[1] * node.ne[2] // node.source(0).ne[2], 1))


def _matmul(node: Tensor) -> Matmul | None:
    weights, inputs, ids, *others = map(node.source, range(ggml.SOURCES))
    form, parameters = format_of(weights.type), node.op_params[:]
    parameters[ggml.SUMS_PRECISION] = 0  # They are float32, which is the most that is asked.
    if parameters[ggml.INPUT_PRECISION] >= ggml.EIGHT_BITS:
        parameters[ggml.INPUT_PRECISION] = 0
    if not form or any(parameters) or any(others) or not _holds(inputs, ggml.F32):
        return None
    is_repacked = bool(weights.extra)
    if weights.op != ggml.NO_OP or is_repacked or node.ne[3] != 1:
        return None
    has_experts = node.op == ggml.MUL_MAT_ID
    if not (_holds(ids, ggml.I32) if has_experts else weights.ne[2] == 1 and not ids):
        return None
    kernel, (columns, outputs) = Matmul(best_isa(), form, has_experts), weights.ne[:2]
    return (
        kernel if columns * outputs >= SMALLEST_WEIGHT and kernel.takes(outputs, columns) else None
    )


def _attention(node: Tensor) -> Attention | None:
    queries, keys, values, mask, sinks, cells, *others = map(node.source, range(ggml.SOURCES))
    scale, alibi, softcap = struct.unpack_from("3f", node.op_params)
    if alibi or any(others) or any(node.op_params[ggml.ATTENTION_PARAMETERS :]):
        return None
    tensors = queries, keys, values, mask, sinks, cells
    kinds = ggml.F32, ggml.F16, ggml.F16, ggml.F16, ggml.F32, ggml.I32
    if not all(_holds(each, kind) for each, kind in zip(tensors, kinds, strict=True) if each):
        return None
    _, tokens, heads, sequences = queries.ne
    if keys.ne[1:] != values.ne[1:] or keys.ne[3] not in (1, sequences) or heads % keys.ne[2]:
        return None
    if mask and (mask.ne[2] != 1 or mask.ne[3] not in (1, sequences)):
        return None
    if (cells and not mask) or min(keys.ne[0], values.ne[0]) < NARROWEST_HEAD:
        return None
    return attention_for(
        tokens,
        key_width=keys.ne[0],
        value_width=values.ne[0],
        group=heads // keys.ne[2],
        scale=scale,
        softcap=softcap,
        has_mask=bool(mask),
        has_sinks=bool(sinks),
        has_cells=bool(cells),
    )


def _holds(tensor: Tensor, kind: int) -> bool:
    """Side by side, in each of its rows."""
    return bool(tensor.type == kind and tensor.nb[0] == ggml.type_size(kind))

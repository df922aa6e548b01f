"""Linear layers in q8_0, on `gateway_kernels`."""

import ctypes
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from gateway_kernels.calls import Kernel, run
from gateway_kernels.formats import FORMATS
from gateway_kernels.isa import best_isa
from gateway_kernels.matmul import Matmul

FORMAT = FORMATS["q8_0"]
SMALLEST_WEIGHT = 2**16
ROWS_AT_ONCE = 256


class QuantizedWeight(Tensor):
    """Looks like float32. A model that computes with it directly gets it widened for that call."""

    blocks: Tensor
    is_transposed: bool

    def __new__(cls, weight: Tensor, *, is_transposed: bool) -> Self:
        made: Self = Tensor._make_wrapper_subclass(cls, weight.shape, dtype=torch.float32)
        rows = weight.T if is_transposed else weight
        made.blocks = torch.cat(list(map(_to_blocks, torch.split(rows, ROWS_AT_ONCE))))
        made.is_transposed = is_transposed
        return made

    def widened(self) -> Tensor:
        blocks = torch.unflatten(self.blocks, 1, (-1, FORMAT.block_bytes))
        scales = blocks[..., :2].contiguous().view(torch.float16).float()
        rows = (blocks[..., 2:].view(torch.int8) * scales).flatten(1)
        return rows.T if self.is_transposed else rows

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.widened, (args, kwargs or {}))
        return func(*args, **kwargs)


@torch.no_grad()
def quantize(model: Any) -> None:
    """Layer by layer, from the precision that it was saved in. The rest becomes float32."""
    kernel = Matmul(best_isa(), FORMAT)
    for module in model.modules():
        if type(module) not in (torch.nn.Linear, Conv1D) or module.weight.numel() < SMALLEST_WEIGHT:
            continue
        is_transposed = isinstance(module, Conv1D)
        if kernel.takes(*module.weight.shape[:: -1 if is_transposed else 1]):
            weight = QuantizedWeight(module.weight, is_transposed=is_transposed)
            del module.weight
            module.weight, module.forward = weight, partial(_multiply, kernel, module)
    model.float()


def quantized_bytes(model: Any) -> int:
    weights = (vars(module).get("weight") for module in model.modules())
    return sum(each.blocks.nbytes for each in weights if isinstance(each, QuantizedWeight))


def precision_of(model: Any) -> torch.dtype:
    """The type that rounds about as much as the model's arithmetic does."""
    is_quantized = quantized_bytes(model) or getattr(model, "is_quantized", False)
    return torch.bfloat16 if is_quantized else model.dtype


def run_on_torchs_threads(kernel: Kernel, *tensors: Tensor | None) -> None:
    arrays = [None if each is None else each.detach().numpy() for each in tensors]
    run(kernel, arrays, torch.get_num_threads(), _openmp_team)


def _multiply(kernel: Matmul, module: Any, input: Tensor) -> Tensor:
    blocks = module.weight.blocks
    rows = input.reshape(-1, input.shape[-1]).float().contiguous()
    if rows.shape[1] * FORMAT.block_bytes != blocks.shape[1] * FORMAT.block_values:
        raise ValueError(f"a layer of the shape {module.weight.shape} got {input.shape}")
    output = rows.new_empty(len(rows), len(blocks))
    run_on_torchs_threads(kernel, output, blocks, rows)
    if module.bias is not None:
        output += module.bias
    return output.view(*input.shape[:-1], len(blocks))


def _to_blocks(rows: Tensor) -> Tensor:
    values = rows.float().reshape(len(rows), -1, FORMAT.block_values)
    scales = values.abs().amax(-1, keepdim=True) / 127
    integers = (values / scales.clamp(min=1e-30)).round_().to(torch.int8)
    return torch.cat((scales.half().view(torch.uint8), integers.view(torch.uint8)), -1).flatten(1)


def _openmp_team(function: int, argument: int, threads: int) -> None:
    """A second pool of threads would compete with torch's, which spin between operations."""
    _gomp_parallel()(function, argument, threads, 0)


@cache
def _gomp_parallel() -> Any:
    kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    return kind(("GOMP_parallel", ctypes.CDLL(torch._C.__file__)))

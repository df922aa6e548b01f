"""A quicker matrix product for the few rows of a decoding step, in float32 on a CPU.

Such a step is bound by reading the weights. BLAS libraries are tuned for big products: given one
row they may use one thread, and given a few they first repack the weights.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

MOST_ROWS = 32
SMALLEST_WEIGHT = 2**16


def speed_up_products(model: Any, threads: int) -> None:
    for module in model.modules():
        if type(module) not in (torch.nn.Linear, Conv1D):
            continue
        if module.weight.dtype != torch.float32 or module.weight.numel() < SMALLEST_WEIGHT:
            continue
        if isinstance(module, Conv1D):  # GPT-2's linear layer, which keeps its weight transposed.
            module.weight.data = module.weight.T.contiguous().T
        weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        parts = next(parts for parts in range(threads, 0, -1) if len(weight) % parts == 0)
        module.forward = partial(_product, weight, weight.unflatten(0, (parts, -1)), module.bias)


def _product(weight: Tensor, parts: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    """Each thread takes one part of the weight's rows."""
    count, _, width = parts.shape
    rows = input.numel() // width
    if not 0 < rows <= MOST_ROWS:
        return torch.nn.functional.linear(input, weight, bias)
    # The input, transposed and repeated for each part. Every call counts: a step makes hundreds.
    output = torch.bmm(parts, input.contiguous().as_strided((count, width, rows), (0, 1, width)))
    if rows > 1:
        output = output.permute(2, 0, 1).contiguous()
    output = output.view(*input.shape[:-1], -1)
    return output if bias is None else output.add_(bias)

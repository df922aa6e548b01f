"""Another matrix product for the few rows of a decoding step, in float32 on a CPU.

Such a step is bound by reading the weights. BLAS libraries are tuned for big products: given one
row they may use one thread, and given a few they first repack the weights. That depends on the
processor, so both products are timed at start-up.
"""

import math
import time
from collections.abc import Callable, Sequence, Set
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

# Each count of rows that is timed, and the counts that it stands for.
ROWS = {1: range(1, 2), 4: range(2, 9), 16: range(9, 33)}
SMALLEST_WEIGHT = 2**16
TIMED_BYTES = 2**28  # More than a processor's caches hold.
ROUNDS = 3
LEAST_GAIN = 1.1


class PackedMatmul:
    def __init__(self, module: Any, threads: int) -> None:
        if isinstance(module, Conv1D):  # GPT-2's linear layer, which keeps its weight transposed.
            module.weight.data = module.weight.T.contiguous().T
        self.weight: Tensor = (
            module.weight.T if isinstance(module, Conv1D) else module.weight
        ).data
        self._bias: Tensor | None = module.bias
        count = next(count for count in range(threads, 0, -1) if len(self.weight) % count == 0)
        self._parts = self.weight.unflatten(0, (count, -1))

    def choose(self, counts: Set[int], input: Tensor) -> Tensor:
        is_ours = input.numel() // input.shape[-1] in counts
        return self.in_parts(input) if is_ours else self.by_torch(input)

    def by_torch(self, input: Tensor) -> Tensor:
        return torch.nn.functional.linear(input, self.weight, self._bias)

    def in_parts(self, input: Tensor) -> Tensor:
        """Each thread takes one part of the weight's rows."""
        count, _, width = self._parts.shape
        rows = input.numel() // width
        # The input, transposed and repeated for each part. Every call counts: a step has hundreds.
        repeated = input.contiguous().as_strided((count, width, rows), (0, 1, width))
        output = torch.bmm(self._parts, repeated)
        if rows > 1:
            output = output.permute(2, 0, 1).contiguous()
        output = output.view(*input.shape[:-1], -1)
        return output if self._bias is None else output.add_(self._bias)


@torch.no_grad()
def speed_up_products(model: Any, threads: int) -> None:
    products = {
        module: PackedMatmul(module, threads)
        for module in model.modules()
        if type(module) in (torch.nn.Linear, Conv1D)
        and isinstance(module.weight, torch.nn.Parameter)
        and module.weight.dtype == torch.float32
        and module.weight.numel() >= SMALLEST_WEIGHT
    }
    if not products:
        return
    torch.set_num_threads(threads)
    before = accumulate((each.weight.nbytes for each in products.values()), initial=0)
    timed = [it for it, size in zip(products.values(), before, strict=False) if size < TIMED_BYTES]
    if counts := {each for rows in ROWS if _ours_is_faster(timed, rows) for each in ROWS[rows]}:
        for module, product in products.items():
            module.forward = partial(product.choose, counts)


def _ours_is_faster(products: Sequence[PackedMatmul], rows: int) -> bool:
    inputs = [torch.ones(1, rows, each.weight.shape[1]) for each in products]

    def seconds(way: Callable[[PackedMatmul, Tensor], Tensor]) -> float:
        began = time.perf_counter()
        for product, input in zip(products, inputs, strict=True):
            way(product, input)
        return time.perf_counter() - began

    ours = theirs = math.inf
    for _ in range(ROUNDS):
        ours, theirs = (
            min(ours, seconds(PackedMatmul.in_parts)),
            min(theirs, seconds(PackedMatmul.by_torch)),
        )
    return ours * LEAST_GAIN < theirs

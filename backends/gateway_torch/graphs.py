"""Records a step once as a CUDA graph. Replaying it launches all its kernels without Python."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Step: TypeAlias = Callable[[], Tensor]

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
READS = {"item", "is_nonzero", "_local_scalar_dense", "equal", "nonzero", "masked_select"}
INDEXING = {"index", "index_put", "index_put_"}


def sizes_up_to(largest: int) -> list[int]:
    """Largest first, so that the others fit in its memory."""
    return [largest, *(size for size in reversed(SIZES) if size < largest)]


class WithoutReads(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Raises where the host would wait for the device. Within a capture, that could spoil CUDA."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        has_mask = name in INDEXING and any(
            it is not None and it.dtype == torch.bool for it in args[1]
        )
        if name in READS or has_mask or (name == "where" and len(args) == 1):
            raise NotImplementedError(f"its step reads a value from the device, with {name}")
        return func(*args, **kwargs or {})


def record_all(steps: Sequence[Step], device: torch.device) -> list[Step]:
    """A replay gives the same tensor each time, and may overwrite those of the others."""
    for step in steps:  # This also compiles and loads their kernels.
        with WithoutReads():  # type: ignore[no-untyped-call]
            step()
    return list(capture(steps, device))


def capture(steps: Sequence[Step], device: torch.device) -> Iterator[Step]:
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    for step in steps:
        graph = torch.cuda.CUDAGraph()
        # Other models may be running on other threads.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            output = step()
        yield _replayer(graph, output)


def _replayer(graph: torch.cuda.CUDAGraph, output: Tensor) -> Step:
    def replay() -> Tensor:
        graph.replay()
        return output

    return replay

"""Records a step once as a CUDA graph. Replaying it launches all its kernels without Python."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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
        result = func(*args, **kwargs or {})
        places = {
            it.is_cpu for it in tree_leaves((args, result)) if torch.is_tensor(it) and it.ndim
        }
        if len(places) > 1 or (name == "lift_fresh" and not result.is_cpu):
            raise NotImplementedError(f"its step copies between host and device, with {name}")
        return result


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
        recording = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
        with torch.cuda.stream(stream), recording:  # A capture that fails keeps its stream.
            output = step()
        # Within a capture, transformers may choose a far slower way to run a mixture of experts.
        replay = _replayer(graph, output)
        yield replay if _seconds(replay) <= _seconds(step) else _keeping(replay, step)


def _keeping(unused: Step, step: Step) -> Step:
    """A pool whose only graph has been freed while its output lives fails the next capture."""

    def run(_: Step = unused) -> Tensor:
        return step()

    return run


def _seconds(step: Step) -> float:
    for _ in range(2):  # The first replay also uploads the graph.
        began = time.perf_counter()
        step()
        torch.cuda.current_stream().synchronize()
    return time.perf_counter() - began


def _replayer(graph: torch.cuda.CUDAGraph, output: Tensor) -> Step:
    def replay() -> Tensor:
        graph.replay()
        return output

    return replay

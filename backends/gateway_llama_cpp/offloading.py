"""Which layers go to which GPU. The context is fitted afterwards, to the memory that they leave."""

import ctypes
import shutil
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

import llama_cpp as llama
from llama_cpp._ggml import libggml

from gateway import SettingError
from gateway_common.cache_memory import USUAL_TOKENS
from gateway_llama_cpp import devices
from gateway_llama_cpp.header import Header
from gateway_llama_cpp.layer_sizes import EXPERTS, Layer, layers_of
from gateway_llama_cpp.native import logger
from gateway_llama_cpp.options import Options

MARGIN_BYTES = 2**30  # On each GPU, for the compute buffers. llama-server leaves the same.
FEWEST_SEQUENCES = 4
UNDO_TOKENS = 3  # With an MTP head. Each costs a copy of every sequence's recurrent state.


class Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


@dataclass(frozen=True)
class Offloading:
    layers: int
    """Counted from the output layer. -1 is all."""
    shares: list[float]
    host_experts: tuple[int, ...] = ()
    """The blocks that keep their experts on the host."""
    host_expert_bytes: int = 0

    def apply(self, settings: llama.llama_model_params) -> object:
        """Keep the result for as long as the model lasts."""
        settings.n_gpu_layers = self.layers
        if self.shares:
            settings.tensor_split = (ctypes.c_float * llama.llama_max_devices())(*self.shares)
        if not self.host_experts:
            return None
        libggml.ggml_backend_cpu_buffer_type.restype = ctypes.c_void_p
        pattern = rf"blk\.({'|'.join(map(str, self.host_experts))})\.{EXPERTS}"
        overrides = (Override * 2)(
            Override(pattern.encode(), libggml.ggml_backend_cpu_buffer_type())
        )
        settings.tensor_buft_overrides = ctypes.addressof(overrides)  # type: ignore[assignment]
        return overrides


def gpu_room(options: Options) -> int:
    """The bytes that are free on discrete GPUs, if the model may use them."""
    return sum(devices.free_memory((devices.DISCRETE,))) if options.gpu_layers else 0


def plan_offloading(
    header: Header, context_length: int | None, options: Options, others: int = 0
) -> Offloading:
    """`others` is the bytes of what else will go to the first GPU, such as an image encoder."""
    free, shares = devices.free_memory(devices.GPUS), options.tensor_split
    if len(shares) > len(free):
        problem = f"it has {len(shares)} shares, and llama.cpp finds {len(free)} GPUs."
        raise SettingError(("options", "tensor_split"), problem)
    if options.gpu_layers and not free and shutil.which("nvidia-smi"):
        logger.warning(
            "This build of llama.cpp cannot use the NVIDIA GPU. Install the CUDA toolkit, and run: "
            "CMAKE_ARGS=-DGGML_CUDA=on pip install --force-reinstall --no-deps --no-cache-dir "
            "llama-cpp-python==%s",
            llama.__version__,
        )
    if options.gpu_layers != "auto":
        return Offloading(options.gpu_layers, shares)
    rooms = [max(each - MARGIN_BYTES, 0) for each in free]
    rooms[:1] = [max(each - others, 0) for each in rooms[:1]]
    if not any(rooms):
        return Offloading(0, shares)
    shares = shares or list(map(float, rooms))
    return _fitted(header, context_length, options, rooms, shares)


def _fitted(
    header: Header,
    context_length: int | None,
    options: Options,
    rooms: list[int],
    shares: list[float],
) -> Offloading:
    """A token needs few of the experts and all the rest, so the experts are the first to stay."""
    usual = min(header.number("context_length") or USUAL_TOKENS, USUAL_TOKENS)
    tokens = options.cache_tokens or max(context_length or usual, usual)
    is_set = "max_sequences" in options.model_fields_set
    sequences = options.max_sequences if is_set else FEWEST_SEQUENCES
    states = sequences * (1 + UNDO_TOKENS * (options.mtp and header.has_mtp_head))
    layers = layers_of(header, tokens, states, sequences, options.kv_cache_type or "f16")
    # The GPU that fills first decides.
    room = min(own * sum(shares) / it for own, it in zip(rooms, shares, strict=False) if it)
    dense = list(accumulate(it.weights + it.cache for it in reversed(layers)))
    if dense[-1] + sum(it.experts for it in layers) <= room:
        return Offloading(-1, shares)
    count = sum(total <= room for total in dense)
    on_host = tuple(block for block, layer in enumerate(layers) if layer.experts)
    if count == len(layers):
        cache = options.expert_cache_bytes / sum(shares)
        spare = [own - cache * share for own, share in zip(rooms, shares, strict=False)]
        on_host = _experts_left(layers, spare, shares)
    kept = f", and {len(on_host)} keep their experts in host memory" if on_host else ""
    logger.info("%d of %d layers fit on the GPU%s", count, len(layers), kept)
    return Offloading(count, shares, on_host, sum(layers[block].experts for block in on_host))


def _experts_left(layers: list[Layer], rooms: list[float], shares: list[float]) -> tuple[int, ...]:
    """llama.cpp shares the layers out by number. Each GPU then takes the experts that fit."""
    ends = [total / sum(shares) for total in accumulate(shares)]
    gpus = [bisect_right(ends, block / len(layers)) for block in range(len(layers))]
    for gpu, layer in zip(gpus, layers, strict=True):
        rooms[gpu] -= layer.weights + layer.cache
    left = []
    for block in reversed(range(len(layers))):
        if layers[block].experts <= max(rooms[gpus[block]], 0):
            rooms[gpus[block]] -= layers[block].experts
        else:
            left.append(block)
    return tuple(reversed(left))

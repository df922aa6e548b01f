"""Which layers go to which GPU. The context is fitted afterwards, to the memory that they leave."""

import ctypes
import shutil
from dataclasses import dataclass
from itertools import accumulate

import llama_cpp as llama
from llama_cpp._ggml import libggml

from gateway import SettingError
from gateway_common.cache_memory import USUAL_TOKENS
from gateway_llama_cpp import devices
from gateway_llama_cpp.header import Header
from gateway_llama_cpp.layer_sizes import EXPERTS, layers_of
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
    host_experts: int = 0
    """How many of the first blocks keep their experts on the host."""
    host_expert_bytes: int = 0

    def apply(self, settings: llama.llama_model_params) -> object:
        """Keep the result for as long as the model lasts."""
        settings.n_gpu_layers = self.layers
        if self.shares:
            settings.tensor_split = (ctypes.c_float * llama.llama_max_devices())(*self.shares)
        if not self.host_experts:
            return None
        libggml.ggml_backend_cpu_buffer_type.restype = ctypes.c_void_p
        pattern = rf"blk\.({'|'.join(map(str, range(self.host_experts)))})\.{EXPERTS}"
        overrides = (Override * 2)(
            Override(pattern.encode(), libggml.ggml_backend_cpu_buffer_type())
        )
        settings.tensor_buft_overrides = ctypes.addressof(overrides)  # type: ignore[assignment]
        return overrides


def plan_offloading(header: Header, context_length: int | None, options: Options) -> Offloading:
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
    if not any(rooms):
        return Offloading(0, shares)
    shares = shares or list(map(float, rooms))
    # The GPU that fills first decides.
    room = min(own * sum(shares) / it for own, it in zip(rooms, shares, strict=False) if it)
    return _fitted(header, context_length, options, room, shares)


def _fitted(
    header: Header, context_length: int | None, options: Options, room: float, shares: list[float]
) -> Offloading:
    """A token needs few of the experts and all the rest, so the experts are the first to stay."""
    usual = min(header.number("context_length") or USUAL_TOKENS, USUAL_TOKENS)
    tokens = options.cache_tokens or max(context_length or usual, usual)
    is_set = "max_sequences" in options.model_fields_set
    sequences = options.max_sequences if is_set else FEWEST_SEQUENCES
    states = sequences * (1 + UNDO_TOKENS * (options.mtp and header.has_mtp_head))
    layers = layers_of(header, tokens, states, sequences, options.kv_cache_type or "f16")[::-1]
    dense = list(accumulate(it.weights + it.cache for it in layers))
    experts = list(accumulate(it.experts for it in layers))
    if dense[-1] + experts[-1] <= room:
        return Offloading(-1, shares)
    count = sum(total <= room for total in dense)
    # Several GPUs share out the layers by number, so theirs must be of one size.
    spare = room - dense[-1] if sum(map(bool, shares)) == 1 else 0
    fitting = [total for total in experts if total <= max(spare, 0)]
    on_host = len(layers) - len(fitting)
    kept = f", and {on_host} keep their experts in host memory" if on_host else ""
    logger.info("%d of %d layers fit on the GPU%s", count, len(layers), kept)
    return Offloading(count, shares, on_host, experts[-1] - fitting[-1])

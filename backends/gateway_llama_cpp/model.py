"""A GGUF file in memory, with all that must be freed along with it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp as llama

from gateway import ModelSettings, StartupError
from gateway_common.cores import usable_cores
from gateway_common.fingerprints import stamps
from gateway_common.gguf_names import parts_of
from gateway_common.sources import is_gguf
from gateway_llama_cpp.accelerator.dispatch import find_accelerator
from gateway_llama_cpp.companions import find_head, find_mmproj
from gateway_llama_cpp.header import Header
from gateway_llama_cpp.inspection import gguf_footprint, why_unreadable
from gateway_llama_cpp.native import logger, owned, take_errors
from gateway_llama_cpp.offloading import gpu_room, plan_offloading
from gateway_llama_cpp.options import CacheType, Options
from gateway_llama_cpp.precision import Precision
from gateway_llama_cpp.ready_made import other_quantizations
from gateway_llama_cpp.vocabulary import NativeEncoder, read_tokenizer, vocab_of

# Models that also read images want four coordinates for a row. Text is at (p, p, p, 0).
Position = llama.llama_pos * 4

# ggml's numbers for them.
CACHE_TYPES = {"f32": 0, "f16": 1, "bf16": 30, "q8_0": 8, "q4_0": 2}
# A guess. libmtmd's own estimate is only in its C++ interface.
ENCODER_BUFFER_BYTES = 2**29


class LoadedModel:
    def __init__(self, path: Path, own: ModelSettings, options: Options) -> None:
        self.path = path
        self.stamps = stamps(map(path.with_name, parts_of(path.name)))
        """From before it was read, so a file that replaces it meanwhile is not taken for it."""
        self.threads = options.threads or usable_cores()
        self._options = options
        self.header = header = Header.of(path)
        if not header.is_cut_short:
            smaller = partial(other_quantizations, own) if is_gguf(own) else dict
            gguf_footprint(header, options).require_room(own, options, smaller, gpu_room(options))
        self.mmproj = find_mmproj(own, path, options.mmproj)
        head = find_head(path, header) if options.mtp else None
        others = sum(it.stat().st_size for it in {self.mmproj, head} - {path} if it)
        others += ENCODER_BUFFER_BYTES if self.mmproj else 0
        self._offloading = plan_offloading(header, own.context_length, options, others)
        layers = self._offloading.layers
        self.is_on_gpu = layers != 0 and llama.llama_supports_gpu_offload()
        self._accelerator = None
        is_exact = all(kind == CACHE_TYPES["f32"] for kind in header.tensor_types.values())
        if options.cpu_kernels and not is_exact:
            is_timed = not own.deterministic
            self._accelerator = find_accelerator(header, self.threads, is_timed=is_timed)
        with ExitStack() as stack:
            settings = llama.llama_model_default_params()
            settings.use_extra_bufts = not self._accelerator or self._accelerator.repacks
            self._overrides = self._offloading.apply(settings)
            settings.load_mtp = head == path
            loaded = llama.llama_model_load_from_file(bytes(path), settings)
            if not loaded:
                reason = why_unreadable(path, header, take_errors())
                raise StartupError(f"llama.cpp cannot read {path}: {reason}")
            stack.callback(llama.llama_model_free, loaded)
            self.handle: llama.llama_model_p = loaded
            self.head = self.handle if head == path else head and self._load_head(head, stack)
            """The model that has the MTP head."""
            encoder = NativeEncoder(vocab_of(self.handle))
            stack.callback(encoder.close)
            self.tokenizer = read_tokenizer(self.handle, encoder)
            self._resources = stack.pop_all()
        blocks = llama.llama_model_n_layer(self.handle)
        self.gpu_share = min(layers / blocks, 1) if layers > 0 else float(layers < 0)
        """Of its layers, where it `is_on_gpu`."""
        file_type = llama.llama_model_ftype(self.handle)
        usual: CacheType = "f32" if file_type == llama.LLAMA_FTYPE_ALL_F32 else "f16"
        kernels = self._accelerator.version if self._accelerator else None
        self.precision = Precision(file_type, options.kv_cache_type or usual, kernels)

    def _load_head(self, path: Path, stack: ExitStack) -> llama.llama_model_p | None:
        settings = llama.llama_model_default_params()
        settings.load_mtp, settings.n_gpu_layers = True, -1 if self.is_on_gpu else 0
        settings.use_extra_bufts = not self._accelerator or self._accelerator.repacks
        head: llama.llama_model_p | None = llama.llama_model_load_from_file(bytes(path), settings)
        if head:
            stack.callback(llama.llama_model_free, head)
            sizes = {llama.llama_vocab_n_tokens(vocab_of(each)) for each in (head, self.handle)}
            if len(sizes) == 1:
                return head
        logger.warning(
            "The model drafts without %s, which does not fit it: %s", path, take_errors()
        )
        return None

    @property
    def has_head(self) -> bool:
        return self.head is not None

    @property
    def expert_cache_bytes(self) -> int:
        return self._options.expert_cache_bytes if self._offloading.host_experts else 0

    @property
    def footprint(self) -> dict[str, float]:
        size = llama.llama_model_size(self.handle)
        on_gpu = (size - self._offloading.host_expert_bytes) * self.gpu_share * self.is_on_gpu
        return {"weight_bytes": size, "gpu_bytes": on_gpu}

    def context_settings(self) -> llama.llama_context_params:
        settings: llama.llama_context_params = llama.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = self.threads
        settings.kv_unified = True
        cache_type = self.precision.cache_type
        settings.type_k = settings.type_v = CACHE_TYPES[cache_type]
        # Flash attention would round an f32 cache to 16 bits.
        if (flash := self._options.flash_attention) is not None or cache_type == "f32":
            on, off = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED, llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
            settings.flash_attn_type = on if flash else off
        return settings

    def accelerate(self, settings: Any) -> None:
        """Gives the CPU kernels, if they are on, to the context that these settings will make."""
        if self._accelerator:
            self._accelerator.attach(settings)

    def keep(self, resource: AbstractContextManager[Any]) -> Any:
        """Enters it for as long as the model lasts."""
        return self._resources.enter_context(resource)

    def open_context(self, settings: llama.llama_context_params) -> tuple[Any, Any]:
        """One that lasts as long as the model."""
        return self._resources.enter_context(self.context(settings))

    @contextmanager
    def context(self, settings: llama.llama_context_params) -> Iterator[tuple[Any, Any]]:
        """A context, and a batch for it."""
        failure = f"llama.cpp cannot make a cache of {settings.n_ctx} tokens"
        self.accelerate(settings)
        is_for_head = settings.ctx_type == llama.LLAMA_CONTEXT_TYPE_MTP
        model = self.head if is_for_head and self.head else self.handle
        context = llama.llama_init_from_model(model, settings)
        with owned(context, llama.llama_free, failure):
            batch = llama.llama_batch_ext_init(context)
            with owned(batch, llama.llama_batch_ext_free, "llama.cpp cannot make a batch"):
                yield context, batch

    def close(self) -> None:
        self._resources.close()


def place(batch: Any, indexes: Iterable[int], positions: Iterable[Sequence[int]]) -> list[int]:
    """Gives positions to entries that have just been added, and returns them."""
    placed = list(indexes)
    for index, position in zip(placed, positions, strict=False):
        if index < 0:
            raise RuntimeError(f"llama.cpp refused position {position[0]} with code {index}")
        llama.llama_batch_ext_set_pos(batch, index, Position(*position))
    return placed

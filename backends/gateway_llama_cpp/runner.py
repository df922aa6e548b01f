"""A runner on llama.cpp's C API. All sequences live in one cache, so a fork copies nothing."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from gateway import Capacity, Feed, Logits, Runner, StartupError
from gateway_llama_cpp.architecture import read_architecture
from gateway_llama_cpp.embeddings import Embedder
from gateway_llama_cpp.native import logger, owned, take_errors
from gateway_llama_cpp.options import Options
from gateway_llama_cpp.vocabulary import NativeEncoder, read_tokenizer, vocab_of
from gateway_local.cores import usable_cores
from gateway_local.sizing import plan_capacity

# Quantised kernels round the activations too, and a change of batch moves those roundings.
TOLERANCES = {llama.LLAMA_FTYPE_ALL_F32: 0.01, llama.LLAMA_FTYPE_MOSTLY_F16: 0.25}
COARSE_TOLERANCE = 1.5
# Models that also read images want four coordinates for a row. Text is at (p, p, p, 0).
Position = llama.llama_pos * 4


class LlamaRunner(Runner):
    def __init__(self, path: Path, context_length: int | None, options: Options) -> None:
        with ExitStack() as stack:
            settings = llama.llama_model_default_params()
            settings.n_gpu_layers = options.gpu_layers
            loaded = llama.llama_model_load_from_file(bytes(path), settings)
            model = stack.enter_context(
                owned(loaded, llama.llama_model_free, f"llama.cpp cannot read {path}")
            )
            _require_text_generation(model)
            encoder = NativeEncoder(vocab_of(model))
            stack.callback(encoder.close)
            self.tokenizer = read_tokenizer(model, encoder)
            self.tolerance = TOLERANCES.get(llama.llama_model_ftype(model), COARSE_TOLERANCE)
            self.architecture = read_architecture(model)
            self._embedder = Embedder(model, path)
            trained = llama.llama_model_n_ctx_train(model)
            self.capacity = replace(
                plan_capacity(options, context_length, trained=trained, on_gpu=_offloads(options)),
                can_trim=_can_trim(model),
                embedding_width=self._embedder.width,
            )

            threads = options.threads or usable_cores()
            context = llama.llama_init_from_model(model, _settings(model, self.capacity, threads))
            failure = f"llama.cpp cannot make a cache of {self.capacity.tokens} tokens"
            self._context = stack.enter_context(owned(context, llama.llama_free, failure))
            self._memory: llama.llama_memory_t = llama.llama_get_memory(self._context)
            if not self._memory:
                raise StartupError("it is an embedding model, and does not generate text.")
            batch = llama.llama_batch_ext_init(self._context)
            self._batch = stack.enter_context(
                owned(batch, llama.llama_batch_ext_free, "llama.cpp cannot make a batch")
            )
            self._resources = stack.pop_all()
        logger.info(
            "%s: a context of %d tokens, a cache of %d, %d threads%s",
            path.name,
            self.capacity.context_length,
            self.capacity.tokens,
            threads,
            ", on the GPU" if _offloads(options) else "",
        )

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        batch = self._batch
        llama.llama_batch_ext_clear(batch)
        wanted: list[int] = []
        for feed in feeds:
            for position, index in enumerate(self._add(feed), feed.position):
                if index < 0:
                    raise RuntimeError(f"llama.cpp refused position {position} with code {index}")
                llama.llama_batch_ext_set_pos(batch, index, Position(position, position, position))
            wanted += range(index + 1 - feed.logits, index + 1)
        for index in wanted:
            llama.llama_batch_ext_set_output_logits(batch, index, True)
        if code := llama.llama_process(self._context, llama.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise RuntimeError(f"llama.cpp failed a batch with code {code}: {take_errors()}")
        return [self._row(index) for index in wanted]

    def fork(self, source: int, target: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def trim(self, sequence: int, length: int) -> None:
        if not llama.llama_memory_seq_rm(self._memory, sequence, length, -1):
            raise RuntimeError(f"llama.cpp cannot trim a sequence to {length} tokens")

    def release(self, sequence: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def close(self) -> None:
        self._resources.close()

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        return self._embedder.embed(tokens)

    def _add(self, feed: Feed) -> list[int]:
        """Puts a feed into the batch, and returns its indexes there."""
        batch, sequence = self._batch, feed.sequence
        if feed.embeddings is None:
            return [llama.llama_batch_ext_add_token(batch, sequence, each) for each in feed.tokens]
        rows = self._embedder.for_batch(feed.embeddings)
        return [llama.llama_batch_ext_add_embd(batch, sequence, row) for row in rows]

    def _row(self, index: int) -> Logits:
        row = np.empty(len(self.tokenizer.pieces), np.float32)
        source = llama.llama_get_logits_ith(self._context, index)
        if not source:
            raise RuntimeError(f"llama.cpp gave no logits: {take_errors()}")
        ctypes.memmove(row.ctypes.data, source, row.nbytes)
        return Logits(row)


def _require_text_generation(model: llama.llama_model_p) -> None:
    if llama.llama_model_has_encoder(model) or llama.llama_model_is_diffusion(model):
        raise StartupError("it is not a causal language model.")


def _offloads(options: Options) -> bool:
    return options.gpu_layers != 0 and llama.llama_supports_gpu_offload()


def _can_trim(model: llama.llama_model_p) -> bool:
    # A sliding window's cache overwrites what has left the window, and a trim would need it back.
    forgets = llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model)
    return not forgets and not llama.llama_model_n_swa(model)


def _settings(
    model: llama.llama_model_p, capacity: Capacity, threads: int
) -> llama.llama_context_params:
    settings: llama.llama_context_params = llama.llama_context_default_params()
    settings.n_ctx = capacity.tokens
    settings.n_seq_max = capacity.sequences
    # llama.cpp asserts that a batch could hold a token, and a row, for every sequence.
    settings.n_batch = max(capacity.batch_tokens, capacity.sequences)
    settings.n_outputs_max = max(capacity.batch_logits, capacity.sequences)
    settings.n_ubatch = min(settings.n_batch, 512)
    settings.n_threads = settings.n_threads_batch = threads
    settings.kv_unified = True
    if llama.llama_model_ftype(model) == llama.LLAMA_FTYPE_ALL_F32:
        # Flash attention would round the cache to 16 bits.
        settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        settings.type_k = settings.type_v = llama.GGML_TYPE_F32
    return settings

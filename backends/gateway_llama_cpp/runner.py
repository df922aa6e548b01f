"""A runner on llama.cpp's C API. All sequences live in one cache, so a fork copies nothing."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import llama_cpp as llama
import numpy as np

from gateway import Capacity, Feed, Logits, Runner, SettingError, StartupError
from gateway_llama_cpp.cores import usable_cores
from gateway_llama_cpp.native import logger, owned, take_errors
from gateway_llama_cpp.options import Options
from gateway_llama_cpp.vocabulary import NativeEncoder, read_tokenizer, vocab_of

# A model's full context can need more memory than its weights, so that is left for the asking.
DEFAULT_CONTEXT_LIMIT = 16384
SMALLEST_DEFAULT_CACHE = 8192
# Bounds the memory that scoring a prompt takes.
BATCH_LOGITS = 64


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
            self.capacity = _capacity(model, context_length, options)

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
            for position, token in enumerate(feed.tokens, feed.position):
                index = llama.llama_batch_ext_add_token(batch, feed.sequence, token)
                if index < 0:
                    raise RuntimeError(f"llama.cpp refused token {token} with code {index}")
                llama.llama_batch_ext_set_pos(batch, index, ctypes.byref(llama.llama_pos(position)))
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


def _capacity(model: llama.llama_model_p, context_length: int | None, options: Options) -> Capacity:
    trained = llama.llama_model_n_ctx_train(model)
    if context_length and context_length > trained:
        raise SettingError(("context_length",), f"the model reads at most {trained} tokens.")
    limit = options.cache_tokens or DEFAULT_CONTEXT_LIMIT
    context_length = context_length or min(trained, limit)
    tokens = options.cache_tokens or max(context_length, SMALLEST_DEFAULT_CACHE)
    if tokens < context_length:
        problem = f"should be at least the context_length, {context_length}."
        raise SettingError(("options", "cache_tokens"), problem)
    # Streams wait while a batch runs, so a CPU takes prompts in smaller bites.
    batch_tokens = min(options.batch_tokens or (2048 if _offloads(options) else 256), tokens)
    # A sliding window's cache overwrites what has left the window, and a trim would need it back.
    forgets = llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model)
    return Capacity(
        context_length=context_length,
        tokens=tokens,
        sequences=min(options.max_sequences, tokens),
        batch_tokens=batch_tokens,
        batch_logits=min(max(BATCH_LOGITS, options.max_sequences), batch_tokens),
        can_trim=not forgets and not llama.llama_model_n_swa(model),
    )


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

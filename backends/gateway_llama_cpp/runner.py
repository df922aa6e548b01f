"""A runner on llama.cpp's C API. All sequences live in one cache, so a fork copies nothing."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from gateway import Capacity, Feed, Logits, ModelSettings, Runner, StartupError, Vision
from gateway_common.passes import in_passes
from gateway_common.sanity import require_numbers
from gateway_common.sizing import plan_capacity
from gateway_common.threads import on_a_temporary_thread
from gateway_llama_cpp.adapters import Adapters
from gateway_llama_cpp.architecture import read_architecture
from gateway_llama_cpp.input_rows import InputRows, as_entries
from gateway_llama_cpp.memory import sequences_that_fit
from gateway_llama_cpp.model import LoadedModel, place
from gateway_llama_cpp.native import logger, take_errors
from gateway_llama_cpp.options import Options
from gateway_llama_cpp.positions import Positions
from gateway_llama_cpp.vocabulary import suppressed_tokens


class LlamaRunner(Runner):
    def __init__(
        self, model: LoadedModel, settings: ModelSettings, options: Options, vision: Vision | None
    ) -> None:
        handle, context_length = model.handle, settings.context_length
        if llama.llama_model_has_encoder(handle) or llama.llama_model_is_diffusion(handle):
            raise StartupError("it is not a causal language model.")
        self._model, self.vision = model, vision
        self.tokenizer, self.tolerance = model.tokenizer, model.tolerance
        self.architecture = read_architecture(handle)
        self._input_rows = InputRows(handle, model.path)
        trained = llama.llama_model_n_ctx_train(handle)
        has_state = llama.llama_model_is_recurrent(handle) or llama.llama_model_is_hybrid(handle)
        if has_state and "max_sequences" not in options.model_fields_set:
            fitting = min(sequences_that_fit(model), options.max_sequences)
            options = options.model_copy(update={"max_sequences": fitting})
        self._window = llama.llama_model_n_swa(handle)
        self._suppressed = suppressed_tokens(handle)
        self.capacity = replace(
            plan_capacity(options, context_length, trained=trained, on_gpu=model.is_on_gpu),
            can_trim=not has_state,
            embedding_width=self._input_rows.width,
        )
        self._lora, self.adapters = Adapters(model, settings), set(settings.adapters)
        self._positions = Positions()
        self._context, self._batch = model.open_context(
            _settings(model, self.capacity, has_vision=bool(vision))
        )
        self._memory: llama.llama_memory_t = llama.llama_get_memory(self._context)
        if not self._memory:
            raise StartupError("it does not generate text. To embed with it, set `pooling`.")
        require_numbers(on_a_temporary_thread(lambda: self.forward([Feed(0, 0, [0], 1)]))[0].values)
        self.release(0)
        logger.info(
            "%s: a context of %d tokens, a cache of %d, %d sequences, %d threads%s",
            model.path.name,
            self.capacity.context_length,
            self.capacity.tokens,
            self.capacity.sequences,
            model.threads,
            ", on the GPU" if model.is_on_gpu else "",
        )

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        # A context has one adapter and one kind of mask at a time, and some take no mixed batch.
        return in_passes(feeds, lambda it: (it.adapter, it.tile and it.sequence), self._one_pass)

    def _one_pass(self, feeds: Sequence[Feed]) -> list[Logits]:
        batch, tile = self._batch, feeds[0].tile
        self._lora.activate(self._context, feeds[0].adapter)
        if self.vision:
            llama.llama_set_causal_attn(self._context, not (tile and tile.is_bidirectional))
        llama.llama_batch_ext_clear(batch)
        wanted: list[int] = []
        for feed in feeds:
            indexes = place(batch, self._add(feed), self._positions.of_feed(feed))
            wanted += indexes[len(indexes) - feed.logits :]
        for index in wanted:
            llama.llama_batch_ext_set_output_logits(batch, index, True)
        if code := llama.llama_process(self._context, llama.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise RuntimeError(f"llama.cpp failed a batch with code {code}: {take_errors()}")
        return [self._row(index) for index in wanted]

    def fork(self, source: int, target: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        self._positions.fork(source, target)

    def trim(self, sequence: int, length: int) -> None:
        position = self._positions.of_token(sequence, length)
        if not llama.llama_memory_seq_rm(self._memory, sequence, position, -1):
            raise RuntimeError(f"llama.cpp cannot trim a sequence to {length} tokens")
        self._positions.trim(sequence, length)

    def can_trim_to(self, sequence: int, length: int) -> bool:
        """llama.cpp may reuse the cells that have left a sequence's window."""
        if self._positions.is_within_an_image(sequence, length):
            return False
        if not (self.capacity.can_trim and self._window):
            return self.capacity.can_trim
        oldest: int = llama.llama_memory_seq_pos_min(self._memory, sequence)
        return 0 <= oldest <= max(self._positions.of_token(sequence, length) - self._window + 1, 0)

    def release(self, sequence: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        self._positions.trim(sequence, 0)

    def close(self) -> None:
        self._model.close()

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        return self._input_rows.embed(tokens)

    def _add(self, feed: Feed) -> list[int]:
        """Puts a feed into the batch, and returns its indexes there."""
        batch, sequence = self._batch, feed.sequence
        if feed.embeddings is None:
            return [llama.llama_batch_ext_add_token(batch, sequence, each) for each in feed.tokens]
        # libmtmd's rows are as llama.cpp wants them already.
        rows = (as_entries if feed.tile else self._input_rows.for_batch)(feed.embeddings)
        return [llama.llama_batch_ext_add_embd(batch, sequence, row) for row in rows]

    def _row(self, index: int) -> Logits:
        row = np.empty(len(self.tokenizer.pieces), np.float32)
        source = llama.llama_get_logits_ith(self._context, index)
        if not source:
            raise RuntimeError(f"llama.cpp gave no logits: {take_errors()}")
        ctypes.memmove(row.ctypes.data, source, row.nbytes)
        if len(self._suppressed):
            row[self._suppressed] = -np.inf
        return Logits(row)


def _settings(
    model: LoadedModel, capacity: Capacity, *, has_vision: bool
) -> llama.llama_context_params:
    settings = model.context_settings()
    settings.swa_full = True  # Or a window's cache would have no room to keep prefixes.
    settings.n_ctx = capacity.tokens
    settings.n_seq_max = capacity.sequences
    # llama.cpp asserts that a batch could hold a token, and a row, for every sequence.
    settings.n_batch = max(capacity.batch_tokens, capacity.sequences)
    settings.n_outputs_max = max(capacity.batch_logits, capacity.sequences)
    # Rows that attend to each other cannot be cut across the parts of a pass.
    settings.n_ubatch = settings.n_batch if has_vision else min(settings.n_batch, 512)
    return settings

"""A runner on llama.cpp's C API. All sequences live in one cache, so a fork copies nothing."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from gateway import Feed, Logits, ModelSettings, Runner, StartupError
from gateway_common.passes import in_passes
from gateway_common.sanity import require_numbers
from gateway_common.threads import on_a_temporary_thread
from gateway_llama_cpp.adapters import Adapters
from gateway_llama_cpp.architecture import read_architecture
from gateway_llama_cpp.context import fingerprint, open_context
from gateway_llama_cpp.input_rows import InputRows, as_entries
from gateway_llama_cpp.memory import CacheShape
from gateway_llama_cpp.model import LoadedModel, place
from gateway_llama_cpp.mtp import Head
from gateway_llama_cpp.native import logger, take_errors
from gateway_llama_cpp.options import Options
from gateway_llama_cpp.positions import Positions
from gateway_llama_cpp.states import PARTIAL, WHOLE, get_state, set_state, state_size
from gateway_llama_cpp.vision import MtmdVision
from gateway_llama_cpp.vocabulary import suppressed_tokens
from gateway_llama_cpp.windows import SharedWindows

NO_FREE_CELLS = 1  # A batch that gets this code has changed nothing.
ABORTED = 2
# ggml asks after each operation whether to stop. This answers with no need of the GIL.
IS_NOT_EMPTY = ctypes.cast(ctypes.CDLL(None).strlen, llama.ggml_abort_callback)


class LlamaRunner(Runner):
    def __init__(
        self,
        model: LoadedModel,
        settings: ModelSettings,
        options: Options,
        vision: MtmdVision | None,
    ) -> None:
        handle = model.handle
        if llama.llama_model_has_encoder(handle) or llama.llama_model_is_diffusion(handle):
            raise StartupError("it is not a causal language model.")
        self._model, self.vision = model, vision
        self.tokenizer, self.tolerance = model.tokenizer, model.precision.tolerance
        self.architecture = read_architecture(handle) | model.footprint
        self._input_rows = InputRows(handle, model.path)
        self._suppressed = suppressed_tokens(handle)
        self._lora = Adapters(model, settings, options.adapter)
        self.adapters = set(settings.adapters)
        self._positions = Positions()
        shape = on_a_temporary_thread(lambda: CacheShape.measure(model))
        capacity, self._context, self._batch = open_context(
            model, shape, settings.context_length, options, sees=bool(vision)
        )
        self.capacity = replace(
            capacity,
            embedding_width=self._input_rows.width,
            undo_tokens=llama.llama_n_rs_seq(self._context),
            has_draft_head=model.has_head,
            # Only a plain KV cache on the CPU is as it was once the new tokens are trimmed.
            can_interrupt=not (
                shape.window or shape.state_bytes or model.has_head or model.is_on_gpu
            ),
        )
        self._head: Head | None = None
        if model.has_head:
            self._head = on_a_temporary_thread(lambda: Head(model, self._context, capacity))
        self._undone: set[int] = set()  # llama.cpp takes these back only in their next pass.
        files = [*self._lora.stamps, *(vision.stamps if vision else [])]
        self.fingerprint = repr((fingerprint(model, capacity, files), settings.adapters))
        self._memory: llama.llama_memory_t = llama.llama_get_memory(self._context)
        self._windows: SharedWindows | None = None
        window = capacity.window if shape.has_ring else None
        first = Feed(0, capacity.context_length if window else 0, [0], 1)
        require_numbers(on_a_temporary_thread(lambda: self.forward([first]))[0].values)
        if window:
            self._windows = SharedWindows(self._context, window, first.position)
        self.release(0)
        logger.info(
            "%s: a context of %d tokens, a cache of %d, %d sequences, %d threads%s%s",
            model.path.name,
            self.capacity.context_length,
            self.capacity.tokens,
            self.capacity.sequences,
            model.threads,
            ", on the GPU" if model.is_on_gpu else "",
            ", drafting with its MTP head" if self._head else "",
        )

    def forward(self, feeds: Sequence[Feed]) -> list[Logits]:
        # A context has one adapter and one kind of mask at a time, and some take no mixed batch.
        return in_passes(feeds, lambda it: (it.adapter, it.tile and it.sequence), self._one_pass)

    def try_forward(self, feeds: Sequence[Feed], stop: bytearray) -> list[Logits] | None:
        if any(feed.tile for feed in feeds):  # An image's positions cannot be trimmed in part.
            return self.forward(feeds)
        flag = ctypes.addressof(ctypes.c_char.from_buffer(stop))
        llama.llama_set_abort_callback(self._context, IS_NOT_EMPTY, ctypes.c_void_p(flag))
        try:
            return self.forward(feeds)
        except InterruptedError:
            for feed in feeds:
                self.trim(feed.sequence, feed.position)
            return None
        finally:
            llama.llama_set_abort_callback(
                self._context, llama.ggml_abort_callback(), ctypes.c_void_p()
            )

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
        code = llama.llama_process(self._context, llama.LLAMA_PROCESS_TYPE_DECODE, batch)
        if code == NO_FREE_CELLS and self._windows:
            self._windows.free_old_cells()
            code = llama.llama_process(self._context, llama.LLAMA_PROCESS_TYPE_DECODE, batch)
        if code == ABORTED:
            take_errors()
            raise InterruptedError
        if code:
            raise RuntimeError(f"llama.cpp failed a batch with code {code}: {take_errors()}")
        if self._head:
            self._head.observe(feeds)
            self._undone.difference_update(feed.sequence for feed in feeds)
        return [self._row(self._context, index) for index in wanted]

    def predict(self, feeds: Sequence[Feed]) -> list[Logits | None]:
        return self._head.predict(feeds, self._row) if self._head else [None] * len(feeds)

    def fork(self, source: int, target: int) -> None:
        if source in self._undone:  # The fork would get the state from before that.
            self._set_state(source, PARTIAL, self.checkpoint(source))
        if self._head:
            self._head.fork(source, target)
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        self._positions.fork(source, target)
        if self._windows:
            self._windows.forked |= {source, target}

    def trim(self, sequence: int, length: int) -> None:
        position = self._positions.of_token(sequence, length)
        if not llama.llama_memory_seq_rm(self._memory, sequence, position, -1):
            raise RuntimeError(f"llama.cpp cannot trim a sequence to {length} tokens")
        self._positions.trim(sequence, length)
        if self.capacity.undo_tokens:
            self._undone.add(sequence)

    def can_trim_to(self, sequence: int, length: int) -> bool:
        """llama.cpp may reuse the cells that have left a sequence's window."""
        if self._positions.is_within_an_image(sequence, length):
            return False
        if not (self.capacity.can_trim and (window := self.capacity.window)):
            return self.capacity.can_trim
        oldest: int = llama.llama_memory_seq_pos_min(self._memory, sequence)
        return 0 <= oldest <= max(self._positions.of_token(sequence, length) - window + 1, 0)

    def release(self, sequence: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        self._positions.trim(sequence, 0)
        self._undone.discard(sequence)
        if self._head:
            self._head.release(sequence)
        if self._windows:
            self._windows.forked.discard(sequence)

    def save(self, sequence: int) -> memoryview:
        return get_state(self._context, sequence, WHOLE, self._positions.trailer(sequence))

    def state_size(self, sequence: int) -> int:
        return state_size(self._context, sequence, WHOLE)

    def restore(self, sequence: int, state: memoryview) -> None:
        self._set_state(sequence, WHOLE, self._positions.restore(sequence, state))

    def checkpoint(self, sequence: int) -> memoryview:
        return get_state(self._context, sequence, PARTIAL)

    def roll_back(self, sequence: int, length: int, checkpoint: memoryview) -> None:
        self._set_state(sequence, PARTIAL, checkpoint)
        self.trim(sequence, length)
        self._undone.discard(sequence)

    def close(self) -> None:
        self._model.close()

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        return self._input_rows.embed(tokens)

    def _set_state(self, sequence: int, flags: int, state: memoryview) -> None:
        if self._windows:  # A failure for want of cells would empty the sequence.
            self._windows.free_old_cells()
        set_state(self._context, sequence, flags, state)
        self._undone.discard(sequence)

    def _add(self, feed: Feed) -> list[int]:
        """Puts a feed into the batch, and returns its indexes there."""
        batch, sequence = self._batch, feed.sequence
        if feed.embeddings is None:
            return [llama.llama_batch_ext_add_token(batch, sequence, each) for each in feed.tokens]
        # libmtmd's rows are as llama.cpp wants them already.
        rows = (as_entries if feed.tile else self._input_rows.for_batch)(feed.embeddings)
        return [llama.llama_batch_ext_add_embd(batch, sequence, row) for row in rows]

    def _row(self, context: Any, index: int) -> Logits:
        row = np.empty(len(self.tokenizer.pieces), np.float32)
        source = llama.llama_get_logits_ith(context, index)
        if not source:
            raise RuntimeError(f"llama.cpp gave no logits: {take_errors()}")
        ctypes.memmove(row.ctypes.data, source, row.nbytes)
        if len(self._suppressed):
            row[self._suppressed] = -np.inf
        return Logits(row)

"""Sizes a model's context, and opens it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import llama_cpp as llama

from gateway import Capacity, StartupError
from gateway_common.architecture import stretched_context
from gateway_common.cache_memory import FEWEST_TOKENS, TokenBudget
from gateway_common.fingerprints import stamps
from gateway_common.sizing import check_context, plan_capacity
from gateway_llama_cpp import windows
from gateway_llama_cpp.architecture import read_rope
from gateway_llama_cpp.layer_sizes import LARGEST_PART
from gateway_llama_cpp.memory import CacheShape, room_for_tokens, sequences_that_fit
from gateway_llama_cpp.model import LoadedModel
from gateway_llama_cpp.native import metadata
from gateway_llama_cpp.options import Options

# On a CPU, a token attends across all the cells in use, even those of other sequences.
IDLE_TOKENS_ON_A_CPU = 16384


def open_context(
    model: LoadedModel, shape: CacheShape, wanted: int | None, options: Options, *, sees: bool
) -> tuple[Capacity, Any, Any]:
    """Returns the context and its batch too. A default that proves too large is halved."""
    trained = llama.llama_model_n_ctx_train(model.handle)
    if wanted:
        trained = stretched_context(read_rope(model.handle), trained)
    check_context(options, wanted, trained)
    sequences, rows = options.max_sequences, options.batch_tokens_on(gpu=model.is_on_gpu)
    if shape.sequence_bytes and "max_sequences" not in options.model_fields_set:
        sequences = min(sequences_that_fit(model, shape), sequences)
    room = room_for_tokens(model, shape, sequences, rows if sees else min(rows, LARGEST_PART))
    while True:
        capacity = plan_capacity(options, wanted, room, trained=trained, on_gpu=model.is_on_gpu)
        capacity = _for_shape(capacity, shape, sequences, sees=sees)
        capacity = replace(
            capacity,
            idle_tokens=None if model.is_on_gpu else IDLE_TOKENS_ON_A_CPU,
            token_bytes=shape.position_bytes,
            sequence_bytes=shape.sequence_bytes,
        )
        try:
            return capacity, *model.open_context(_settings(model, capacity, shape, sees=sees))
        except StartupError:
            if wanted or options.cache_tokens or capacity.tokens <= FEWEST_TOKENS:
                raise
            room = TokenBudget(capacity.tokens // 2, "a larger KV cache could not be allocated")


def fingerprint(model: LoadedModel, capacity: Capacity, other_files: list[object]) -> str:
    """Of the weights, this build of llama.cpp, and the settings that decide what a state holds."""
    handle, settings = model.handle, model.context_settings()
    files = model.stamps, other_files, stamps([Path(llama.llama_cpp._lib._name)])
    # LongRoPE has other factors once the cache is longer than the model's first context.
    key = f"{metadata(handle, 'general.architecture')}.rope.scaling.original_context_length"
    is_long = capacity.tokens > int(metadata(handle, key) or 2**31)
    layout = model.precision, settings.flash_attn_type, model.is_on_gpu, capacity.window
    return repr((llama.__version__, files, is_long, layout))


def _for_shape(capacity: Capacity, shape: CacheShape, sequences: int, *, sees: bool) -> Capacity:
    window = shape.window if (shape.window or 0) < capacity.context_length else None
    # The windows' cache is never larger than the other, so further sequences may cost nothing.
    if not (shape.has_ring and sequences * (shape.window or 0) >= capacity.tokens):
        capacity = replace(capacity, sequences=min(sequences, capacity.sequences))
    if window and shape.has_ring:
        # That cache has room for only one part of a pass beside the windows.
        rows = capacity.batch_tokens if sees else min(capacity.batch_tokens, LARGEST_PART)
        capacity = replace(
            capacity,
            sequences=min(capacity.sequences, windows.MOST_SEQUENCES),
            batch_tokens=rows,
            batch_logits=min(capacity.batch_logits, rows),
        )
    return replace(capacity, can_trim=not shape.state_bytes, can_save=True, window=window)


def _settings(
    model: LoadedModel, capacity: Capacity, shape: CacheShape, *, sees: bool
) -> llama.llama_context_params:
    settings = model.context_settings()
    settings.swa_full = not shape.has_ring  # Recurrent layers rule out the ways of `windows`.
    settings.n_ctx, settings.moe_cache_size = capacity.tokens, model.expert_cache_bytes
    if capacity.window and shape.has_ring:
        settings.n_ctx += capacity.sequences * capacity.window >= capacity.tokens  # Its reserve.
    settings.n_seq_max, settings.n_rs_seq = capacity.sequences, shape.undo_tokens
    # llama.cpp asserts that a batch could hold a token, and a row, for every sequence.
    settings.n_batch = max(capacity.batch_tokens, capacity.sequences)
    settings.n_outputs_max = max(capacity.batch_logits, capacity.sequences)
    # Rows that attend to each other cannot be cut across the parts of a pass.
    settings.n_ubatch = settings.n_batch if sees else min(settings.n_batch, LARGEST_PART)
    return settings

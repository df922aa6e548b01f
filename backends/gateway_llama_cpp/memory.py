"""What a model's cache takes, and so how many tokens and sequences it has by default."""

import sys
from dataclasses import dataclass
from typing import Self

import llama_cpp as llama

from gateway import StartupError, memory_budget
from gateway_common.cache_memory import CacheCost, TokenBudget, budget_on_gpu, budget_on_host
from gateway_llama_cpp import devices
from gateway_llama_cpp.model import LoadedModel, place
from gateway_llama_cpp.offloading import FEWEST_SEQUENCES, UNDO_TOKENS
from gateway_llama_cpp.states import PARTIAL, WHOLE, state_size

ALWAYS_AFFORDABLE_BYTES = 2**28


@dataclass(frozen=True)
class CacheShape:
    token_bytes: int
    """In the layers that keep every token."""
    window: int | None
    window_token_bytes: int
    state_bytes: int
    """Of a sequence's recurrent layers, or 0."""
    undo_tokens: int
    """How many earlier copies of that it keeps."""

    @classmethod
    def measure(cls, model: LoadedModel) -> Self:
        """In a small context, since each architecture has a formula of its own."""
        handle, settings = model.handle, model.context_settings()
        settings.n_ctx = settings.n_batch = settings.n_ubatch = 32
        settings.n_seq_max = 2
        with model.context(settings) as (context, batch):
            if not llama.llama_get_memory(context):
                raise StartupError("it does not generate text. To embed with it, set `pooling`.")
            indexes = [llama.llama_batch_ext_add_token(batch, each, 0) for each in (0, 1, 1)]
            place(batch, indexes, [(at, at, at, 0) for at in (0, 0, 1)])
            llama.llama_process(context, llama.LLAMA_PROCESS_TYPE_DECODE, batch)
            (whole, longer), (part, longer_part) = (
                [state_size(context, each, flags) for each in (0, 1)] for flags in (WHOLE, PARTIAL)
            )
        has_state = llama.llama_model_is_recurrent(handle) or llama.llama_model_is_hybrid(handle)
        # Some files name a window that llama.cpp does not apply. Their partial state is whole.
        window = llama.llama_model_n_swa(handle) if part < whole else 0
        in_window = longer_part - part if window else 0
        state_bytes = max(part, 1) if has_state else 0
        undo_tokens = UNDO_TOKENS if model.has_head and has_state else 0
        token_bytes = longer - whole - in_window
        return cls(token_bytes, window if in_window else None, in_window, state_bytes, undo_tokens)

    @property
    def has_ring(self) -> bool:
        """Whether its windows get a small cache of their own, whose old cells are used again."""
        return bool(self.window and not self.state_bytes)

    @property
    def position_bytes(self) -> int:
        """What each token of the cache's capacity takes."""
        return self.token_bytes + (0 if self.has_ring else self.window_token_bytes)

    @property
    def sequence_bytes(self) -> int:
        """What each sequence takes, whether or not it is in use."""
        states = self.state_bytes * (1 + self.undo_tokens)
        return states or (self.window or 0) * self.window_token_bytes


def sequences_that_fit(model: LoadedModel, shape: CacheShape) -> int:
    """They may take a share of the weights' size, and a quarter of what is free."""
    gpus = devices.free_memory(devices.GPUS) if model.is_on_gpu else []
    most = (sum(gpus) if gpus else memory_budget().available) // 4
    weights: int = llama.llama_model_size(model.handle)
    if shape.state_bytes:
        budget = min(max(weights // 2, ALWAYS_AFFORDABLE_BYTES), most)
        return max(budget // shape.sequence_bytes, FEWEST_SEQUENCES)
    budget = most if gpus and not _shares_memory() else max(weights // 12, ALWAYS_AFFORDABLE_BYTES)
    return FEWEST_SEQUENCES + min(budget, most) // shape.sequence_bytes


def room_for_tokens(
    model: LoadedModel, shape: CacheShape, sequences: int, rows: int
) -> TokenBudget:
    """With passes of `rows` tokens, each of which has a mask as long as the cache."""
    is_flash = model.context_settings().flash_attn_type != llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    scores = 0 if is_flash else 4 * llama.llama_model_n_head(model.handle)
    cached = shape.position_bytes
    cost = CacheCost(cached and cached + rows * (6 + scores), sequences * shape.sequence_bytes)
    if not model.is_on_gpu:
        return budget_on_host(cost)
    free = max(sum(devices.free_memory(devices.GPUS)) - model.expert_cache_bytes, 0)
    on_gpu = budget_on_gpu(cost.times(model.gpu_share), free)
    host_share = 1 if _shares_memory() else 1 - model.gpu_share
    return min(on_gpu, budget_on_host(cost.times(host_share))) if host_share else on_gpu


def _shares_memory() -> bool:
    return sys.platform == "darwin" or bool(devices.free_memory(devices.INTEGRATED_GPUS))

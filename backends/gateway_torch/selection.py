"""Finds the fastest way to run a model that still gives the model's own results, by trying each."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from transformers import DynamicCache

from gateway import Capacity, Feed, SettingError, StartupError, Tokenizer
from gateway_common.cache_memory import (
    COPIES,
    USUAL_TOKENS,
    CacheCost,
    TokenBudget,
    budget_on_gpu,
    budget_on_host,
)
from gateway_torch.attention import IMPLEMENTATION
from gateway_torch.general import GeneralRunner, StepMode
from gateway_torch.kv_cache import KvCache, free_bytes, grown_to_fit
from gateway_torch.options import Options
from gateway_torch.packed import PackedRunner
from gateway_torch.parity import ROOM, ParityCheck
from gateway_torch.quantization import precision_of
from gateway_torch.runner import TorchRunner

logger = logging.getLogger("gateway.torch")

# By name, since transformers 4 lacks the last.
ATTENTION_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
PAGED_DEVICE = "cuda"
LONG_TRIAL = 80  # More keys than the kernel takes at once.
UNKNOWN_ROOM = TokenBudget(USUAL_TOKENS, "it is not known how much memory a token takes")


@dataclass
class RunnerSelection:
    model: Any
    tokenizer: Tokenizer
    options: Options
    threads: int

    def fastest(self, plan: Callable[[TokenBudget], Capacity]) -> TorchRunner:
        """`plan` gives the capacity, once it is known how many tokens there is room for."""
        model = self.model
        parity = ParityCheck(self._general(StepMode.REREAD), torch.finfo(precision_of(model)).eps)
        width = parity.embedding_width()

        def capacity(token_bytes: float = 0, copies: int = 1) -> Capacity:
            room = self._room(copies * token_bytes) if token_bytes else UNKNOWN_ROOM
            return replace(plan(room), embedding_width=width, token_bytes=token_bytes)

        # Token by token is how transformers itself generates, so that shows what rounding does.
        by_tokens = parity.error(self._general(StepMode.TOKENS))
        has_state = by_tokens < parity.gross
        limit = parity.slight + 2 * by_tokens if has_state else parity.slight

        if _only_attention_has_state(model):
            own = model.config.get_text_config(decoder=True)._attn_implementation
            _set_attention(model, IMPLEMENTATION)
            if parity.error(tried := self._packed(ROOM)) < 2 * limit:
                return self._with_a_cache(capacity(tried.cache.token_bytes), tried.cache, 2 * limit)
            _set_attention(model, own)
        # transformers 4 gives some hybrids a wrong state after a short first feed.
        if has_state and not transformers.__version__.startswith("4."):
            # Some models, given several tokens, start their recurrence afresh.
            takes_chunks = parity.error(self._general(StepMode.CHUNKS)) < limit
            mode = StepMode.CHUNKS if takes_chunks else StepMode.TOKENS
            runner = self._general(mode).decode_together()
            if not parity.stacking_error(runner) < limit:
                runner = self._general(mode)
            can_save = parity.saving_error(runner) < 2 * limit
            planned = (
                capacity(max(parity.token_bytes(runner), 1), COPIES) if can_save else capacity()
            )
            runner.capacity = replace(planned, can_trim=False, can_save=can_save)
            return runner
        if parity.error(self._general(StepMode.REREAD)) < parity.gross:
            return self._general(StepMode.REREAD, capacity())
        raise StartupError("it is not a causal language model: its logits depend on later tokens.")

    def _room(self, token_bytes: float) -> TokenBudget:
        cost, device = CacheCost(token_bytes), self.model.device
        if device.type != "cuda":
            return budget_on_host(cost)
        return budget_on_gpu(cost, free_bytes(device), self.options.cache_memory_fraction)

    def _with_a_cache(self, capacity: Capacity, like: KvCache, limit: float) -> TorchRunner:
        if self.model.device.type != PAGED_DEVICE:
            return self._packed(capacity, like)
        if not self.options.cache_tokens:
            capacity = grown_to_fit(capacity, like, self.options.cache_memory_fraction)
        length = max(min(LONG_TRIAL, capacity.context_length), 8)
        parity = ParityCheck(self._packed(ROOM), torch.finfo(self.model.dtype).eps, length)
        limit += 2 * parity.error(self._packed(ROOM))
        for has_graphs in (True, False) if self.options.cuda_graphs else (False,):
            try:
                return self._checked(capacity, like, has_graphs, parity, limit)
            except SettingError:
                raise
            except Exception as error:
                logger.debug("The check failed", exc_info=True)
                what = "CUDA graphs" if has_graphs else "paged attention"
                reason = str(error).strip().partition("\n")[0]
                logger.warning("The model runs without %s, and so more slowly: %s", what, reason)
        _run_the_largest_pass(runner := self._packed(capacity, like))
        return runner

    def _checked(
        self, capacity: Capacity, like: KvCache, has_graphs: bool, parity: ParityCheck, limit: float
    ) -> TorchRunner:
        tried = runner = self._paged(capacity, like, has_graphs)
        if capacity.sequences < ROOM.sequences or capacity.context_length < ROOM.tokens:
            tried = self._paged(ROOM, like, has_graphs)
        if not parity.error(tried) < limit:
            raise ValueError("the logits are wrong")
        return runner

    def _general(self, mode: StepMode, capacity: Capacity = ROOM) -> GeneralRunner:
        return GeneralRunner(self.model, self.tokenizer, capacity, self.threads, mode)

    def _packed(self, capacity: Capacity, like: KvCache | None = None) -> PackedRunner:
        return PackedRunner(self.model, self.tokenizer, capacity, self.threads, like)

    def _paged(self, capacity: Capacity, like: KvCache, has_graphs: bool) -> TorchRunner:
        from gateway_torch.paged import PagedRunner  # Only torch's builds for CUDA bring Triton.

        runner = PagedRunner(self.model, self.tokenizer, capacity, self.threads, like)
        _run_the_largest_pass(runner)
        if has_graphs:
            runner.record_graphs()
        return runner


def _set_attention(model: Any, name: str) -> None:
    """An encoder of images keeps its own."""
    sees = hasattr(model, "get_image_features") and hasattr(model.config, "text_config")
    model.set_attn_implementation({"text_config": name} if sees else name)


def _run_the_largest_pass(runner: TorchRunner) -> None:
    """So that memory runs out now, and not in a request."""
    count = min(runner.capacity.batch_tokens, runner.capacity.context_length)
    try:
        runner.forward([Feed(0, 0, [0] * count, min(runner.capacity.batch_logits, count))])
    except torch.OutOfMemoryError as error:
        problem = "a pass does not fit beside the KV cache. Lower this, or the cache's size."
        raise SettingError(("options", "batch_tokens"), problem) from error
    runner.release(0)


def _only_attention_has_state(model: Any) -> bool:
    config = model.config.get_text_config(decoder=True)
    # Llama 4 counts positions by itself, which shows only after thousands of tokens.
    if not model.is_backend_compatible() or getattr(config, "attn_temperature_tuning", False):
        return False
    layers = DynamicCache(config=config).layers
    return all(type(layer).__name__ in ATTENTION_LAYERS for layer in layers)

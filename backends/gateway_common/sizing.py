"""The options that mean the same on every local backend, and the capacity that they give."""

import logging

from pydantic import BaseModel, Field

from gateway import Capacity, SettingError
from gateway_common.cache_memory import TokenBudget
from gateway_common.pooling import Pooling

logger = logging.getLogger("gateway")

CONTEXT_WITHOUT_A_LIMIT = 2**17
SMALLEST_DEFAULT_CACHE = 8192
# Bounds the memory that scoring a prompt takes.
BATCH_LOGITS = 64


class EngineOptions(BaseModel):
    threads: int | None = Field(None, ge=1, le=512)
    cache_tokens: int | None = Field(None, ge=2, lt=2**31)
    max_sequences: int = Field(64, ge=1, le=256)
    batch_tokens: int | None = Field(None, ge=1, le=2**16)
    pooling: Pooling | None = None

    def batch_tokens_on(self, *, gpu: bool) -> int:
        """Streams wait while a batch runs, so a CPU prefills in smaller chunks."""
        return self.batch_tokens or (2048 if gpu else 256)


def check_context(sizes: EngineOptions, context_length: int | None, trained: int | None) -> None:
    """`trained` is the most that the model can read, where it has a limit."""
    if context_length and trained and context_length > trained:
        raise SettingError(("context_length",), f"the model reads at most {trained} tokens.")
    if context_length and sizes.cache_tokens and sizes.cache_tokens < context_length:
        problem = f"should be at least the context_length, {context_length}."
        raise SettingError(("options", "cache_tokens"), problem)


def plan_capacity(
    sizes: EngineOptions,
    context_length: int | None,
    room: TokenBudget,
    *,
    trained: int | None,
    on_gpu: bool,
) -> Capacity:
    if sizes.cache_tokens:
        room = TokenBudget(sizes.cache_tokens, "that is options.cache_tokens")
    if not context_length:
        own = trained or sizes.cache_tokens or CONTEXT_WITHOUT_A_LIMIT
        context_length = min(own, room.tokens)
        reduced = f"reduced from {own} to {context_length} tokens: {room.reason}"
        logger.info(
            "The context is %s. Set context_length to change it.",
            reduced if context_length < own else f"the model's own, {own} tokens",
        )
    tokens = sizes.cache_tokens or max(context_length, min(SMALLEST_DEFAULT_CACHE, room.tokens))
    batch_tokens = min(sizes.batch_tokens_on(gpu=on_gpu), tokens)
    return Capacity(
        context_length=context_length,
        tokens=tokens,
        sequences=min(sizes.max_sequences, tokens),
        batch_tokens=batch_tokens,
        batch_logits=min(max(BATCH_LOGITS, sizes.max_sequences), batch_tokens),
    )

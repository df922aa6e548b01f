"""The options that mean the same on every local backend, and the capacity that they give."""

from pydantic import BaseModel, Field

from gateway import Capacity, SettingError
from gateway_common.recipe import Pooling

# A model's full context can need more memory than its weights, so that is left for the asking.
DEFAULT_CONTEXT_LIMIT = 16384
SMALLEST_DEFAULT_CACHE = 8192
# Bounds the memory that scoring a prompt takes.
BATCH_LOGITS = 64


class Sizes(BaseModel):
    threads: int | None = Field(None, ge=1, le=512)
    cache_tokens: int | None = Field(None, ge=2, lt=2**31)
    max_sequences: int = Field(64, ge=1, le=256)
    batch_tokens: int | None = Field(None, ge=1, le=2**16)
    pooling: Pooling | None = None


def plan_capacity(
    sizes: Sizes, context_length: int | None, *, trained: int | None, on_gpu: bool
) -> Capacity:
    """`trained` is the most that the model can read, where it has a limit."""
    if context_length and trained and context_length > trained:
        raise SettingError(("context_length",), f"the model reads at most {trained} tokens.")
    limit = sizes.cache_tokens or DEFAULT_CONTEXT_LIMIT
    context_length = context_length or min(trained or limit, limit)
    tokens = sizes.cache_tokens or max(context_length, SMALLEST_DEFAULT_CACHE)
    if tokens < context_length:
        problem = f"should be at least the context_length, {context_length}."
        raise SettingError(("options", "cache_tokens"), problem)
    # Streams wait while a batch runs, so a CPU prefills in smaller chunks.
    batch_tokens = min(sizes.batch_tokens or (2048 if on_gpu else 256), tokens)
    return Capacity(
        context_length=context_length,
        tokens=tokens,
        sequences=min(sizes.max_sequences, tokens),
        batch_tokens=batch_tokens,
        batch_logits=min(max(BATCH_LOGITS, sizes.max_sequences), batch_tokens),
    )

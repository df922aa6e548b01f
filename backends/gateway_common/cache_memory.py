"""How many tokens of KV cache a model may take by default, given the memory that is free."""

import math
from dataclasses import dataclass

from gateway import Capacity, ModelSettings, memory_budget
from gateway_common.sources import unpacking, weight_bytes

# Up to this many tokens, the caches may share all that is free. Beyond, they leave room for more.
USUAL_TOKENS = 16384
FEWEST_TOKENS, STEP = 2048, 256
MARGIN_BYTES = 2**30
COPIES = 4  # Of a token, where a fork copies its state, and so does each step for a moment.


@dataclass(frozen=True)
class CacheCost:
    """In bytes."""

    per_token: float
    fixed: float = 0

    def times(self, share: float) -> "CacheCost":
        return CacheCost(self.per_token * share, self.fixed * share)

    def tokens_within(self, size: float) -> int:
        return int(min(max(size - self.fixed, 0) / max(self.per_token, 1), 2**30))


@dataclass(frozen=True, order=True)
class TokenBudget:
    tokens: int
    reason: str
    """Why there are no more, for the log."""


def budget_on_host(cost: CacheCost) -> TokenBudget:
    """A long context leaves half of the memory for saved prompts and for other programs."""
    budget = memory_budget()
    return _room(cost, budget.spare, 1 / 2, "memory")


def budget_on_gpu(cost: CacheCost, free: int, share: float = 1) -> TokenBudget:
    return _room(cost, free, share, "GPU memory")


def reserved_bytes(capacity: Capacity) -> int:
    """For a runner whose cache takes memory only as it fills, which later models must allow for."""
    return capacity.bytes_for(capacity.tokens, capacity.sequences)


def _room(cost: CacheCost, free: int, share: float, kind: str) -> TokenBudget:
    models = memory_budget().other_models
    needs = [need for each in models if (need := _need_of(each))]
    certain = [size for each in models if not each.lazy and (size := _loaded_bytes(each))]
    margin = min(MARGIN_BYTES, free / 4)
    usual = cost.tokens_within((free - margin - sum(certain)) / (len(certain) + 1))
    longest = cost.tokens_within((free - margin - sum(needs)) * share / (len(needs) + 1))
    tokens = max(min(usual, USUAL_TOKENS), longest, FEWEST_TOKENS) // STEP * STEP
    others = f", with {len(needs)} more to load" if needs else ""
    each = f"a token takes {cost.per_token / 1e3:.0f} kB"
    return TokenBudget(tokens, f"{free / 1e9:.1f} GB of {kind} is free{others}, and {each}")


def _loaded_bytes(model: ModelSettings) -> int:
    """0 where that is not known yet. On a CPU, torch widens the weights."""
    size = weight_bytes(model) or 0
    return size and size * (unpacking(model) or (2 if model.backend == "torch" else 1))


def _need_of(model: ModelSettings) -> float:
    """Its weights may be widened as they load, and it needs a cache of its own."""
    size = weight_bytes(model)
    return math.inf if size is None else size and (unpacking(model) or 2) * size + MARGIN_BYTES

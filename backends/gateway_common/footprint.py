"""Refuses a model that cannot fit in memory, and says what would."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gateway import ModelSettings, require_memory, spell_size
from gateway_common.cache_memory import FEWEST_TOKENS, STEP, USUAL_TOKENS
from gateway_common.sizing import EngineOptions

Smaller = Callable[[], Mapping[str, float]]
"""Gives the sizes of the weights in other quantisations, each by how to ask for it."""

# For the buffers of a pass. It decides only when another model is unloaded.
WORKING_BYTES = 2**28
OVERRIDE = "To load it anyway, set the model's `check_memory: false`."


@dataclass(frozen=True)
class Footprint:
    """In bytes. It errs on the low side, so that nothing that would run is refused."""

    weights: float
    cache: Callable[[int], float] = lambda tokens: 0
    longest: int | None = None
    """The model's own context."""

    def require_room(
        self,
        settings: ModelSettings,
        sizes: EngineOptions,
        smaller: Smaller = dict,
        gpu_bytes: int = 0,
    ) -> None:
        if not settings.check_memory:
            return
        asked = sizes.cache_tokens or settings.context_length
        least, usual = (
            asked or min(tokens, self.longest or tokens) for tokens in (FEWEST_TOKENS, USUAL_TOKENS)
        )
        require_memory(
            int(self.weights + self.cache(least)),
            int(self.weights + self.cache(usual)) + WORKING_BYTES,
            lambda free: self._advice(free, least, smaller),
            gpu_bytes=gpu_bytes,
        )

    def _advice(self, free: int, tokens: int, smaller: Smaller) -> str:
        ways = []
        if self.weights + self.cache(STEP) <= free:
            context = STEP
            while self.weights + self.cache(2 * context) <= free:
                context *= 2
            context = min(context, self.longest or context)
            ways.append(f"A context of {context} tokens would fit (--context {context}).")
        needs = [(size + self.cache(tokens), name) for name, size in smaller().items()]
        if fitting := [each for each in needs if each[0] <= free]:
            need, name = max(fitting)
            ways.append(f"With {name} it would fit, in {spell_size(need)}.")
        return " ".join([*(ways or ["Choose a smaller model, or free some memory."]), OVERRIDE])

"""Finds the fastest way to run a model that still gives the model's own results, by trying each."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers import DynamicCache

from gateway import Capacity, Feed, StartupError, Tokenizer
from gateway_torch.attention import IMPLEMENTATION
from gateway_torch.general import GeneralRunner, Pace
from gateway_torch.packed import PackedRunner
from gateway_torch.runner import TorchRunner

logger = logging.getLogger("gateway.torch")

TEXT = "One, two, three: the lamp is on, and the door is open. One, two, three: the lamp is"
# By name, since transformers 4 lacks the last.
ATTENTION_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
LENGTH, CUT = 12, 8
ROOM = Capacity(context_length=32, tokens=32, sequences=2, batch_tokens=32, batch_logits=32)


def fastest_runner(
    model: Any, tokenizer: Tokenizer, capacity: Capacity, threads: int
) -> TorchRunner:
    def make(pace: Pace | None, room: Capacity = ROOM) -> TorchRunner:
        if pace is None:
            return PackedRunner(model, tokenizer, room, threads)
        return GeneralRunner(model, tokenizer, room, threads, pace)

    trial = Trial(make(Pace.REREAD), torch.finfo(model.dtype).eps)
    capacity = replace(capacity, embedding_width=trial.embedding_width())
    # Token by token is how transformers itself generates, so that shows what rounding does.
    by_tokens = trial.error(make(Pace.TOKENS))
    has_state = by_tokens < trial.gross
    limit = trial.slight + 2 * by_tokens if has_state else trial.slight

    if _only_attention_has_state(model):
        own = model.config._attn_implementation
        model.set_attn_implementation(IMPLEMENTATION)
        if trial.error(make(None)) < 2 * limit:
            return make(None, capacity)
        model.set_attn_implementation(own)
    # transformers 4 gives some hybrids a wrong state after a short first feed.
    if has_state and not transformers.__version__.startswith("4."):
        # Some models, given several tokens, start their recurrence afresh.
        return make(
            Pace.CHUNKS if trial.error(make(Pace.CHUNKS)) < limit else Pace.TOKENS, capacity
        )
    if trial.error(make(Pace.REREAD)) < trial.gross:
        return make(Pace.REREAD, capacity)
    raise StartupError("it is not a causal language model: its logits depend on later tokens.")


class Trial:
    """A short text, and its logits from one plain pass. Errors are relative to their spread."""

    def __init__(self, plain: TorchRunner, epsilon: float) -> None:
        self.slight = max(epsilon, 1e-4)
        self.gross = 20 * self.slight
        self._plain = plain
        ids = plain.tokenizer.encode(TEXT, control=False)[:LENGTH]
        self._ids = [token % len(plain.tokenizer.pieces) for token in ids]
        self._expected = _run(plain, Feed(0, 0, self._ids, LENGTH))
        if not np.isfinite(self._expected).all():
            raise StartupError("its logits are not numbers. Try a wider `dtype`.")

    def embedding_width(self) -> int | None:
        """None unless rows do all that ids do: a model may use the ids in later layers too."""
        try:
            rows = self._plain.embed(self._ids)
            logits = _run(self._plain, Feed(1, 0, [0] * LENGTH, LENGTH, rows))
        except Exception:
            logger.debug("The model takes no embeddings", exc_info=True)
            return None
        return rows.shape[1] if self._difference(logits) < self.slight else None

    def error(self, runner: TorchRunner) -> float:
        """That of reading the text in steps, behind another sequence in the same batch."""
        ids = self._ids
        try:
            steps = [
                _run(runner, Feed(1, 0, ids[::-1][:3], 0), Feed(0, 0, ids[:CUT], CUT)),
                _run(runner, Feed(0, CUT, ids[CUT:-1], LENGTH - CUT - 1)),
                _run(runner, Feed(1, 3, ids[:1], 0), Feed(0, LENGTH - 1, ids[-1:], 1)),
            ]
            return self._difference(np.concatenate(steps))
        except Exception:
            logger.debug("It cannot run %s", runner.way, exc_info=True)
            return np.inf

    def _difference(self, logits: NDArray[np.float32]) -> float:
        errors = (logits - self._expected).std(axis=1) / self._expected.std(axis=1)
        return float(errors.max())


def _run(runner: TorchRunner, *feeds: Feed) -> NDArray[np.float32]:
    return np.stack([row.values for row in runner.forward(feeds)])


def _only_attention_has_state(model: Any) -> bool:
    config = model.config.get_text_config(decoder=True)
    # Llama 4 counts positions by itself, which shows only after thousands of tokens.
    if not model.is_backend_compatible() or getattr(config, "attn_temperature_tuning", False):
        return False
    layers = DynamicCache(config=config).layers
    return all(type(layer).__name__ in ATTENTION_LAYERS for layer in layers)

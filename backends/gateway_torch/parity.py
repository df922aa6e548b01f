"""Holds a way of running a model against one plain pass of it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray

from gateway import Capacity, Feed, StartupError
from gateway_torch.general import GeneralRunner
from gateway_torch.runner import TorchRunner

logger = logging.getLogger("gateway.torch")

TEXT = "One, two, three: the lamp is on, and the door is open. One, two, three: the lamp is"
ROOM = Capacity(context_length=128, tokens=128, sequences=2, batch_tokens=128, batch_logits=16)


class ParityCheck:
    """A short text, and its logits from one plain pass. Errors are relative to their spread."""

    def __init__(self, plain: TorchRunner, epsilon: float, length: int = 12) -> None:
        self.slight = max(epsilon, 1e-4)
        self.gross = 20 * self.slight
        self._plain = plain
        ids = islice(cycle(plain.tokenizer.encode(TEXT, control=False)), length)
        self._ids = [token % len(plain.tokenizer.pieces) for token in ids]
        self._expected = _run(plain, Feed(0, 0, self._ids, length))
        if not np.isfinite(self._expected).all():
            raise StartupError("its logits are not numbers. Try a wider `dtype`.")

    def embedding_width(self) -> int | None:
        """None unless rows do all that ids do: a model may use the ids in later layers too."""
        try:
            rows = self._plain.embed(self._ids)
            logits = _run(self._plain, Feed(1, 0, [0] * len(rows), len(rows), rows))
        except Exception:
            logger.debug("The model takes no embeddings", exc_info=True)
            return None
        return rows.shape[1] if self._difference(logits) < self.slight else None

    def error(self, runner: TorchRunner) -> float:
        """That of reading the text in steps, behind another sequence in the same batch."""
        ids, cut = self._ids, len(self._ids) - max(len(self._ids) // 6, 4)
        with _trying(runner, "It cannot run %s", runner.way):
            steps = [
                _run(runner, Feed(1, 0, ids[::-1][:3], 0), Feed(0, 0, ids[:cut], cut)),
                _run(runner, Feed(0, cut, ids[cut:-1], len(ids) - cut - 1)),
                _run(runner, Feed(1, 3, ids[:1], 0), Feed(0, len(ids) - 1, ids[-1:], 1)),
            ]
            return self._difference(np.concatenate(steps))
        return np.inf

    def stacking_error(self, runner: TorchRunner) -> float:
        """That of decoding the text in two sequences at once, one of them far behind."""
        ids, lead = self._ids, len(self._ids) - 4
        with _trying(runner, "Its sequences cannot share a call"):
            _run(runner, Feed(0, 0, ids[:lead], 1), Feed(1, 0, ids[:1], 1))
            logits = self._expected.copy()
            for at in range(3):
                feeds = (
                    Feed(n, it, ids[it : it + 1], 1) for n, it in enumerate((lead + at, 1 + at))
                )
                logits[[lead + at, 1 + at]] = _run(runner, *feeds)
            logits[4:6] = _run(runner, Feed(1, 4, ids[4:6], 2))
            return self._difference(logits)
        return np.inf

    def saving_error(self, runner: GeneralRunner) -> float:
        """That of going on from a checkpoint, in a sequence that has been saved and restored."""
        ids, cut = self._ids, len(self._ids) // 2
        with _trying(runner, "Its state cannot be saved"):
            first = _run(runner, Feed(0, 0, ids[:cut], cut))
            runner.learn_to_save(0)
            checkpoint = runner.checkpoint(0)
            _run(runner, Feed(0, cut, ids[:3], 1))
            runner.learn_to_save(0)
            runner.restore(1, runner.save(0))
            runner.roll_back(1, cut, checkpoint)
            rest = _run(runner, Feed(1, cut, ids[cut:], len(ids) - cut))
            return self._difference(np.concatenate((first, rest)))
        return np.inf

    def token_bytes(self, runner: TorchRunner) -> float:
        """How much a state that can be saved grows with each token."""
        sizes = []
        for count in (4, len(self._ids)):
            _run(runner, Feed(0, 0, self._ids[:count], 1))
            sizes.append(runner.state_size(0))
            runner.release(0)
        return (sizes[1] - sizes[0]) / (len(self._ids) - 4)

    def _difference(self, logits: NDArray[np.float32]) -> float:
        errors = (logits - self._expected).std(axis=1) / self._expected.std(axis=1)
        return float(errors.max())


@contextmanager
def _trying(runner: TorchRunner, *failure: str) -> Iterator[None]:
    """Logs a failure and goes on, with both sequences empty."""
    try:
        yield
    except Exception:
        logger.debug(*failure, exc_info=True)
    finally:
        runner.release(0)
        runner.release(1)


def _run(runner: TorchRunner, *feeds: Feed) -> NDArray[np.float32]:
    return np.stack([row.values for row in runner.forward(feeds)])

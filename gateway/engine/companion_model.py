"""Runs an auxiliary model, between the passes of the model that it serves."""

import threading
from collections import abc
from typing import Self

import numpy as np

from gateway.backend import Runner
from gateway.decoding.arrays import CacheKeys
from gateway.decoding.logits import Logits
from gateway.decoding.token_list import TokenList
from gateway.engine.kv_cache.rollback import choose_rollback
from gateway.engine.prompt.encoded import EncodedPrompt
from gateway.engine.request.driver import Driver
from gateway.engine.request.request import Request
from gateway.engine.request.sequence import Sequence
from gateway.engine.scheduler.scheduler import Scheduler
from gateway.engine.speculation.planner import LONGEST_DRAFT
from gateway.errors import GatewayError, shutting_down
from gateway.generation import Generation

# A prefill may pause at a multiple of this. If that place moved with each call, none would pass it.
STRIDE = 64


class CompanionModel:
    """An `AuxiliaryModel`. Its callers' thread steps a scheduler, with a request for each row."""

    def __init__(self, runner: Runner) -> None:
        rollback = choose_rollback(runner)
        self.context_length = runner.capacity.context_length
        self.can_roll_back = rollback.allows_drafts
        self._tokenizer = runner.tokenizer
        self._scheduler: Scheduler | None = Scheduler(runner, rollback, label="A companion's model")
        self._running = threading.Lock()

    def __deepcopy__(self, _: object) -> Self:
        """A processor's forks share it."""
        return self

    def rows(self, wanted: abc.Sequence[tuple[CacheKeys, str, int]]) -> list[list[Logits]]:
        return self._run(wanted, is_one_pass=False)

    def rows_in_one_pass(self, wanted: abc.Sequence[tuple[CacheKeys, str]]) -> dict[int, Logits]:
        found = self._run([(*each, 1) for each in wanted], is_one_pass=True)
        return {at: rows[0] for at, rows in enumerate(found) if rows}

    def close(self) -> None:
        """After this, the runner may be closed."""
        with self._running:
            self._scheduler = None

    def _run(
        self, wanted: abc.Sequence[tuple[CacheKeys, str, int]], *, is_one_pass: bool
    ) -> list[list[Logits]]:
        requests = [self._request_for(*each) for each in wanted]
        rows = [request.driver.sequences[0].rows for request in requests]
        with self._running:
            if not (scheduler := self._scheduler):
                raise shutting_down()
            try:
                for request in requests:
                    scheduler.add(request)
                while scheduler.step() and not is_one_pass:
                    pass
            finally:
                for request in requests:
                    scheduler.cancel(request)
        for request in requests:
            if request.outbox and isinstance(request.outbox[-1], GatewayError):
                raise request.outbox[-1]
        return rows

    def _request_for(self, tokens: CacheKeys, scope: str, count: int) -> Request:
        keys = np.where(tokens < len(self._tokenizer.pieces), tokens, 0)  # Paddings may differ.
        certain = max(len(keys) - LONGEST_DRAFT - 1, 0)  # It is not told which are drafts.
        prompt = EncodedPrompt(keys, stable_length=certain - certain % STRIDE)
        sequence = Sequence(None, prompt, TokenList(keys), len(keys), len(keys) - count, [])
        sequence.certain = certain
        generation = Generation((), request_id="", cache_scope=scope)
        return Request(generation, prompt, Driver([sequence]), self._tokenizer)

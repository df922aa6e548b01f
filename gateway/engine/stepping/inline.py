"""Runs logits processors and the draw inside an engine that calls back with each row of logits."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import TypeAlias

from gateway.decoding.branch import Branch, CoreBranch
from gateway.decoding.choice import Choice
from gateway.decoding.default_search import UNUSED, Choices
from gateway.decoding.draws import Sample, sample_on_host
from gateway.decoding.logits import Logits
from gateway.engine.request.step import Sampler
from gateway.engine.stepping.model_thread import ModelThread
from gateway.errors import GatewayError
from gateway.events import Delta
from gateway.plugins.attribution import attribute_errors

Drawer: TypeAlias = Callable[[Sequence[int], Logits], int | None]


class InlineChoice:
    """One choice, which the engine generates as one request while the gateway picks its tokens.

    A draw counts only once the engine shows that it took the token. So the engine may call back
    for every chunk of a prompt, and a token that it changed never goes unnoticed.
    """

    def __init__(self, choices: Choices, choice: Choice, thread: ModelThread) -> None:
        """Only a `Stepper` makes one."""
        self.is_finished = False
        """True once `accept` has returned its last delta."""
        self.is_current = False
        """False once `accept` finds that the engine's request is of no more use."""
        self._choices = choices
        self._choice = choice
        self._thread = thread
        self._request: object = None  # Stands for the engine's request, until a rewind.
        self._start = 0  # The length of that request's prompt.
        self._drawn: tuple[CoreBranch, Sample] | GatewayError | None = None
        self._error: GatewayError | None = None
        self._outbox: list[Delta] = []

    @property
    def branch(self) -> Branch:
        """For reading, between the engine's requests."""
        return self._choice.branch

    async def begin(self, sample: Sampler = sample_on_host) -> tuple[list[int], Drawer]:
        """The prompt for the engine's next request, and the function for its callback.

        That takes the ids so far and their row, on any thread. It returns the token that must
        follow, or None if that does not matter. It never raises: `accept` does that.
        `sample` is as `Runner.sample_batch`.
        """
        request = object()
        await asyncio.wrap_future(self._thread.submit(self._begin, request))
        return self.branch.ids.tolist(), partial(self._call_back, request, sample)

    async def accept(self, length: int, last: int) -> list[Delta]:
        """Says that the engine has `length` tokens, with the prompt. Returns what to send."""
        deltas = await asyncio.wrap_future(self._thread.submit(self._accept, length, last))
        while review := self._choice.branch.awaited:
            await review()
            deltas += await asyncio.wrap_future(self._thread.submit(self._finish_append))
        return deltas

    def _begin(self, request: object) -> None:
        self._request, self._start, self._drawn = request, len(self.branch.ids), None
        self.is_current = True

    def _call_back(
        self, request: object, sample: Sampler, ids: Sequence[int], logits: Logits
    ) -> int | None:
        try:
            drawing = self._thread.submit(self._draw, request, len(ids), ids[-1], logits, sample)
            return drawing.result()
        except (GatewayError, CancelledError):  # The model has been unloaded.
            return None

    def _draw(
        self, request: object, length: int, last: int, logits: Logits, sample: Sampler
    ) -> int | None:
        if request is self._request:
            self._settle(length, last)
        branch = self._choice.branch
        if request is not self._request or self._error:
            return None
        try:
            with attribute_errors("The backend"):
                if length != len(branch.ids) or (self._drawn and length != self._start):
                    self._error = _out_of_step()
                    return None
                # A processor may keep state, which a row from mid-prompt must not leave behind.
                branch = branch.fork() if length == self._start else branch
                draw = self._choices.plan_draw(branch, logits)
                drawn = (draw and sample([draw])[0]) or self._choices.draw_alone(branch, logits)
        except GatewayError as error:
            self._drawn = error
            return None
        self._drawn = branch, drawn
        return drawn.token

    def _accept(self, length: int, last: int) -> list[Delta]:
        self._settle(length, last)
        deltas, self._outbox = self._outbox, []
        if self._error:
            raise self._error
        self.is_finished = self.branch.finish_reason is not None
        self.is_current = self._request is not None
        return deltas

    def _finish_append(self) -> list[Delta]:
        with attribute_errors("The engine"):
            self._choices.append(self._choice, UNUSED, self._outbox.append)
        return self._accept(0, 0)

    def _settle(self, length: int, last: int) -> None:
        choice = self._choice
        if self._error or not self._request or length <= len(choice.branch.ids):
            return
        drawn, self._drawn = self._drawn, None
        try:
            with attribute_errors("The engine"):
                if isinstance(drawn, GatewayError):
                    raise drawn
                if not drawn or (length, last) != (len(choice.branch.ids) + 1, drawn[1].token):
                    raise _out_of_step()
                choice.branch = drawn[0]
                self._choices.append(choice, drawn[1], self._outbox.append)
            branch = choice.branch
            if branch.finish_reason or branch.awaited or len(branch.ids) != length:
                self._request = None
        except GatewayError as error:
            self._error = error


def _out_of_step() -> GatewayError:
    return GatewayError("The backend did not take the token that was drawn for it.")

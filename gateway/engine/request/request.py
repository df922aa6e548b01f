"""A request as the scheduler sees it: its state, its sequences, and what it waits for."""

from collections import abc
from collections.abc import Generator
from contextlib import suppress
from typing import Literal

from gateway.decoding.logits import Logits
from gateway.decoding.search import DrawRequest
from gateway.engine.prompt.encoded import EncodedPrompt
from gateway.engine.request.driver import Driver, Wanted
from gateway.engine.request.prefill import Prefill
from gateway.engine.request.sequence import Sequence
from gateway.engine.waiting import Wait
from gateway.errors import GatewayError
from gateway.events import Event, Progress
from gateway.generation import CacheScope, Generation
from gateway.plugins.attribution import to_gateway_error
from gateway.text.tokenizer import Tokenizer


class Request:
    """Whoever runs it feeds its `sequences`, lets its `waits` end, and then calls `resume`."""

    def __init__(
        self,
        generation: Generation,
        prompt: EncodedPrompt,
        driver: Driver,
        tokenizer: Tokenizer,
        key: str = "",
    ) -> None:
        """`key` stands for the API key whose share of the sequences it uses."""
        self.generation, self.driver, self.key = generation, driver, key
        self.scope, self.is_flex = CacheScope.of(generation), generation.is_flex
        self.prefill = Prefill(generation, prompt, tokenizer)
        self.state: Literal["prefilling", "decoding", "finished"] = "prefilling"
        self.waits: list[Wait] = []
        self.sequences: list[Sequence] = []
        """Those of the current step: one for each branch, and then their companions."""
        self.unallocated: list[list[Sequence]] = []
        """The allocator's list, by prompt, of those that have yet to start in the KV cache."""
        self.outbox: list[Event | Progress | GatewayError] = []
        """Waits here for delivery. A `Usage` or an error is the last entry."""
        self._steps = self._run()

    @property
    def pending(self) -> int:
        """How many tokens are still to be fed in this step."""
        total = 0
        for sequence in self.sequences:
            if sequence.next_row < sequence.length:
                cached = sequence.slot.length if sequence.slot else sequence.common_prefix
                total += sequence.length - cached
        return total

    @property
    def uncached(self) -> int:
        """The room in the KV cache that it needs to start, if it shares nothing with others."""
        return sum([group[0].common_prefix for group in self.unallocated]) + self.pending

    @property
    def gives_way(self) -> bool:
        return not all(wait.keeps_place for wait in self.waits)

    def wait_for(self, wait: Wait) -> None:
        if wait not in self.waits:
            self.waits.append(wait)

    def is_done_waiting(self) -> bool:
        self.waits = [wait for wait in self.waits if not wait.is_over]
        return not self.waits

    def receive(self, sequence: Sequence, fed: int, rows: abc.Sequence[Logits]) -> None:
        """Takes the rows that came of feeding so many of a sequence's tokens."""
        sequence.next_row += len(rows)
        if self.state == "prefilling" and sequence.prompt is self.prefill.prompt:
            try:
                rows = self.prefill.receive(fed, rows)
            except Exception as cause:
                self.fail(to_gateway_error(cause, "The engine"))
        sequence.rows += rows

    def report_progress(self) -> None:
        if self.state == "prefilling":
            self.outbox.append(self.prefill.progress(self.sequences[0]))

    def resume(self) -> DrawRequest | None:
        """Runs until it needs samples, has new `sequences` to be fed, must wait, or finishes."""
        try:
            wanted = None if self.state == "finished" else next(self._steps, None)
        except Exception as cause:
            self.fail(to_gateway_error(cause, "The engine"))
            return None
        if isinstance(wanted, list):
            self.sequences = wanted
        elif isinstance(wanted, DrawRequest):
            return wanted
        elif wanted:
            self.wait_for(wanted)
        return None

    def fail(self, error: GatewayError) -> None:
        if self.state != "finished":
            self.outbox.append(error)
            self.state = "finished"

    def close(self) -> None:
        """Drops its rows of logits and its search at once, and not at the next collection."""
        self.sequences, self.unallocated = [], []
        self.driver.close()
        with suppress(GatewayError):  # A plugin's clean-up has failed, which is in the log.
            self._steps.close()

    def _run(self) -> Generator[Wanted, None, None]:
        sequences = self.driver.start()
        if self.prefill.logprobs:
            sequences[0].next_row = 0
        yield sequences
        del sequences  # Or the prompt's row would stay for the whole reply.
        self.state = "decoding"
        usage = self.prefill.usage(self.sequences[0])
        if self.generation.report_prompt:
            self.outbox.append(self.prefill.report())
        self.outbox.append((yield from self.driver.run(self.outbox.append, usage)))
        self.state = "finished"

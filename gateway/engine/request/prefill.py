"""What a request learns while its prompt is fed."""

import time
from collections import abc
from collections.abc import Callable

from gateway.decoding.arrays import CacheKeys
from gateway.decoding.branch import describe
from gateway.decoding.draws import Sample, scored
from gateway.decoding.logits import Logits
from gateway.engine.prompt.encoded import EncodedPrompt, PromptLogprobs
from gateway.engine.request.sequence import Sequence
from gateway.events import Progress, Prompt, Usage
from gateway.generation import Generation
from gateway.text.tokenizer import Tokenizer


class Prefill:
    def __init__(self, generation: Generation, prompt: EncodedPrompt, tokenizer: Tokenizer) -> None:
        self.prompt, self._tokenizer = prompt, tokenizer
        self._fed = 0
        self._diverged_at: int | None = None
        self._arrived_at = self._started_at = time.monotonic()
        self.logprobs: PromptLogprobs | None = None
        if generation.report_prompt and generation.logprobs is not None:
            first = describe(Sample(int(prompt.keys[0])), tokenizer)
            self.logprobs = PromptLogprobs(prompt.keys, generation.logprobs, [first])

    def note_admission(self, find_divergence: Callable[[CacheKeys], int | None]) -> None:
        if not self._fed and self._diverged_at is None:
            self._diverged_at = find_divergence(self.prompt.keys)

    def note_pass(self) -> None:
        if not self._fed:
            self._started_at = time.monotonic()

    def receive(self, fed: int, rows: abc.Sequence[Logits]) -> abc.Sequence[Logits]:
        """Returns the rows beyond the prompt. Its own are dropped once scored, to save memory."""
        self._fed += fed
        if not (logprobs := self.logprobs):
            return rows
        ids = logprobs.keys[len(logprobs.tokens) :][: len(rows)].tolist()
        for token, row in zip(ids, rows, strict=False):
            logprobs.tokens.append(describe(scored(token, row, logprobs.top), self._tokenizer))
        return rows[len(ids) :]

    def progress(self, sequence: Sequence) -> Progress:
        total = len(self.prompt.keys)
        done = min(sequence.slot.length, total) if sequence.slot else 0
        milliseconds = round(1000 * (time.monotonic() - self._started_at))
        return Progress(total, max(done - self._fed, 0), done, milliseconds)

    def report(self) -> Prompt:
        unscored = (describe(Sample(id), self._tokenizer) for id in self.prompt.keys.tolist())
        return Prompt(tuple(self.logprobs.tokens if self.logprobs else unscored))

    def usage(self, sequence: Sequence) -> Usage:
        cached = max(sequence.length - self._fed, 0)
        return Usage(
            len(self.prompt.keys),
            cached_tokens=cached,
            cache_tier=(sequence.slot.restored_from if sequence.slot else None) or "kv_cache",
            queue_seconds=self._started_at - self._arrived_at,
            # A snapshot may have had more than the KV cache.
            diverged_at_token=self._diverged_at if cached <= (self._diverged_at or 0) else None,
        )

"""One continuation of a prompt, with all the state that must fork with it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from gateway.decoding.logits import DeadEnd, Logits
from gateway.decoding.penalties import Penalties
from gateway.decoding.sampler import Floats, Ids
from gateway.errors import GatewayError
from gateway.events import Delta, Token
from gateway.generation import Generation
from gateway.structure.parser import OutputParser
from gateway.text.detokenizer import Detokenizer
from gateway.text.tokenizer import Tokenizer


class LogitsProcessor:
    """Steers one branch. Its methods run on the engine's thread, so they must be quick."""

    constrains = False
    """True for a grammar. A search should then count the ways to spell one text as one."""
    equivalent: Mapping[str, Any] | None = None
    """What it does, as data. An engine that has exactly that feature may use its own instead."""

    def apply(self, logits: Floats, branch: "Branch") -> None:
        """Change the next token's logits in place. `-inf` forbids a token."""

    def advance(self, token: int) -> None:
        """Note the token that was appended."""

    def forced(self) -> Sequence[int]:
        """The tokens that `apply` will insist on next, so that one pass can feed them all."""
        return ()

    def allows(self, tokens: Sequence[int]) -> bool:
        """Whether these could come next. Needed of what `gateway_compile` returns."""
        raise NotImplementedError

    def fork(self) -> Self:
        """An independent copy. Override this where a deep copy is slow or wrong."""
        return copy.deepcopy(self)


class Branch:
    """Searches fork branches and append to them. The engine keeps the model's state in step."""

    def __init__(
        self,
        prompt: Sequence[int] | Ids,
        generation: Generation,
        tokenizer: Tokenizer,
        processors: Sequence[LogitsProcessor],
        max_tokens: int,
    ) -> None:
        self.ids: Ids = np.array(prompt, np.int32)
        """The prompt's tokens, if it has any, and the output. Replaced as it grows, not changed."""
        self.prompt_length = len(prompt)
        self.deltas: list[Delta] = []
        """The output that no stop string can take back. Forks share the entries they inherit."""
        self.finish_reason: str | None = None
        self._engine_hint: object = None
        """Where the engine last held this branch or its parent. Only the engine uses it."""
        self._tokenizer = tokenizer
        self._processors = processors
        self._logprobs = generation.logprobs
        self._min_tokens = generation.sampling.min_tokens
        self._max_tokens = max_tokens
        self._end_tokens = tokenizer.ending(generation.sampling)
        self._penalties = Penalties(generation.sampling, self._end_tokens)
        control_pieces = (tokenizer.pieces[token] for token in tokenizer.control_tokens)
        self.stops = generation.sampling.stop
        """The request's stop strings, and any that the chat template needs."""
        answer, outline = Detokenizer(self.stops, control_pieces), generation.outline
        self._text = OutputParser(outline, tokenizer, answer) if outline.has_parts else answer

    @property
    def output(self) -> Ids:
        return self.ids[self.prompt_length :]

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - len(self.output)

    @property
    def constrained(self) -> bool:
        return any(processor.constrains for processor in self._processors)

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.deltas = self.deltas.copy()
        twin._processors = [processor.fork() for processor in self._processors]
        twin._text = self._text.fork()
        return twin

    def _end_with_next_token(self) -> None:
        self._max_tokens = len(self.output) + 1

    def process(self, logits: Logits) -> Logits:
        """`logits` after the bias, the penalties and every plugin's processor."""
        logits = self._penalties.apply(logits, self.ids, self.output)
        if not self._processors:
            return logits
        values = logits.values.copy()
        for processor in self._processors:
            processor.apply(values, self)
            if (peak := values.max()) == -np.inf:
                return DeadEnd(values, str(processor))
            if not np.isfinite(peak) and np.isfinite(logits.values.max()):
                raise GatewayError(f"{processor} set a logit to {peak}.")
        return Logits(values)

    def forced(self) -> Sequence[int]:
        """The tokens that a processor expects next, as far as the length limit allows."""
        longest: Sequence[int] = ()
        for processor in self._processors:
            tokens = processor.forced()[: max(self.tokens_left - 1, 0)]
            if problem := self._tokenizer.unknown_id(tokens):
                raise GatewayError(f"{processor} forces a token, and {problem}")
            longest = max(longest, tokens, key=len)
        return longest

    def append(self, token: int, logits: Logits | None) -> Delta | None:
        """Add a token, scored by the model's own `logits`. Returns what this adds to `deltas`."""
        if self.finish_reason or token < 0:
            raise ValueError(f"Token {token} cannot be appended to this branch.")
        self.ids = np.append(self.ids, np.int32(token))
        length = len(self.ids) - self.prompt_length
        is_end = token in self._end_tokens
        report = describe(token, logits, self._logprobs, self._tokenizer, hide=is_end)
        is_last = is_end or length == self._max_tokens
        met_stop = self._text.push(report, may_stop=length > self._min_tokens, is_last=is_last)
        if is_end or met_stop:
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason = "length"
        else:
            for processor in self._processors:
                processor.advance(token)
        if self.finish_reason:
            self._engine_hint = None  # It may hold rows of logits.
        delta = self._text.release(everything=self.finish_reason is not None)
        if not delta.tokens:
            return None
        reason = self.finish_reason
        self.deltas.append(replace(delta, finish_reason=reason) if reason else delta)
        return self.deltas[-1]


def describe(
    token: int, logits: Logits | None, top: int | None, tokenizer: Tokenizer, *, hide: bool = False
) -> Token:
    """A token as events report it: scored, with `top` alternatives, unless either is None."""
    pieces = tokenizer.pieces
    visible = not hide and token not in tokenizer.control_tokens
    if logits is None or top is None:
        return Token(token, pieces[token], visible=visible)
    likeliest = tuple(Token(other, pieces[other], logprob) for other, logprob in logits.top(top))
    return Token(token, pieces[token], logits.logprob(token), likeliest, visible)

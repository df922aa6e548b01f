"""One continuation of a prompt, with all the state that must fork with it."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Protocol, Self, cast

import numpy as np

from gateway.decoding.arrays import Bitmask, CacheKeys, Ids
from gateway.decoding.draws import Draw, Sample, scored
from gateway.decoding.logits import LOWEST_LOGPROB, DeadEnd, Logits
from gateway.decoding.penalties import TokenCounts
from gateway.decoding.processors import LogitsProcessor, MaskProcessor
from gateway.decoding.token_list import TokenList
from gateway.errors import GatewayError
from gateway.events import Delta, Token
from gateway.generation import Generation
from gateway.text.tokenizer import Tokenizer

_ROOT_IDS = count()


class TextDecoder(Protocol):
    """Turns a branch's tokens into deltas: a detokenizer, or an output parser around one."""

    def push(self, token: Token, *, may_stop: bool, is_last: bool) -> bool: ...
    def release(self, *, everything: bool) -> Delta: ...
    def fork(self) -> Self: ...


class Branch:
    """Searches fork branches and append to them. The engine keeps the KV cache in step."""

    def __init__(
        self,
        prompt: CacheKeys,
        generation: Generation,
        tokenizer: Tokenizer,
        text: TextDecoder,
        processors: Sequence[LogitsProcessor],
        max_tokens: int,
    ) -> None:
        self.ids: Ids = prompt[prompt >= 0].astype(np.int32)
        """The prompt's tokens, if it has any, and the output. Replaced as it grows, not changed."""
        self.prompt_length = len(self.ids)
        self.deltas: list[Delta] = []
        """The output that no stop string can take back. Forks share the entries they inherit."""
        self.finish_reason: str | None = None
        self.stops = generation.sampling.stop
        """The request's stop strings, and any that the chat template needs."""
        self._ids = TokenList(self.ids)
        self._keys = TokenList(prompt)
        self._root_id = next(_ROOT_IDS)
        self._generation = generation
        self._tokenizer = tokenizer
        self._text = text
        self._processors = processors
        self._only_masks = all(isinstance(each, MaskProcessor) for each in processors)
        self._min_tokens = generation.sampling.min_tokens
        self._max_tokens = max_tokens
        self._end_tokens = tokenizer.ending(generation.sampling)
        self._counts = TokenCounts(generation.sampling, self.ids, self._end_tokens)

    @property
    def output(self) -> Ids:
        return self.ids[self.prompt_length :]

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - len(self.ids) + self.prompt_length

    @property
    def constrained(self) -> bool:
        return any(processor.constrains for processor in self._processors)

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.deltas = self.deltas.copy()
        twin._processors = [processor.fork() for processor in self._processors]
        twin._text, twin._counts = self._text.fork(), self._counts.fork()
        return twin

    def process(self, logits: Logits) -> Logits:
        """`logits` after the bias, the penalties and every plugin's processor."""
        if penalties := self._counts.penalties(len(self.output)):
            logits = penalties.apply(logits)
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
        return self._append(scored(token, logits, self._generation.logprobs))

    def _append(self, sample: Sample) -> Delta | None:
        token = sample.token
        is_end = token in self._end_tokens
        report = describe(sample, self._tokenizer, hide=is_end)
        self._ids, self._keys = self._ids.appended(token), self._keys.appended(token)
        self.ids = self._ids.array
        length = len(self.ids) - self.prompt_length
        is_last = is_end or length == self._max_tokens
        met_stop = self._text.push(report, may_stop=length > self._min_tokens, is_last=is_last)
        if is_end or met_stop:
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason = "length"
        else:
            self._counts.add(token)
            for processor in self._processors:
                processor.advance(token)
        delta = self._text.release(everything=self.finish_reason is not None)
        if not delta.tokens:
            return None
        reason = self.finish_reason
        self.deltas.append(replace(delta, finish_reason=reason) if reason else delta)
        return self.deltas[-1]


class CoreBranch(Branch):
    """With what only the core may do to it. Every branch is one."""

    sequence_id: int | None = None
    """The engine's sequence that last held this branch, or the one that it was forked from."""

    choice_key: tuple[int, ...] = ()
    """The seed and the choice's index, where the default search draws its tokens."""

    @property
    def draw_key(self) -> tuple[int, ...]:
        return *self.choice_key, self.output_length

    @property
    def has_processors(self) -> bool:
        return bool(self._processors)

    @property
    def cache_keys(self) -> TokenList[np.int64]:
        """As `ids`, with the embeddings of the prompt too."""
        return self._keys

    @property
    def output_length(self) -> int:
        return len(self.ids) - self.prompt_length

    @property
    def vocabulary_size(self) -> int:
        return len(self._tokenizer.pieces)

    @property
    def root_id(self) -> int:
        """The same for all the branches of one prompt, and for no other."""
        return self._root_id

    def ids_with(self, tokens: Sequence[int]) -> Ids:
        return self._ids.extended(tokens).array if tokens else self.ids

    def ends_with(self, token: int) -> bool:
        return token in self._end_tokens

    def end_with_next_token(self) -> None:
        self._max_tokens = self.output_length + 1

    def plan_draw(self, logits: Logits, key: tuple[int, ...], logprobs: int | None) -> Draw | None:
        """The next token, as a row of a batch. None if a processor needs the row's floats."""
        if not self._only_masks:
            return None
        bitmask: Bitmask | None = None
        for processor in cast("Sequence[MaskProcessor]", self._processors):
            if (own := processor.bitmask(self)) is not None:
                bitmask = own if bitmask is None else bitmask & own
        penalties = self._counts.penalties(self.output_length)
        return Draw(logits, self._generation.sampling, key, penalties, bitmask, logprobs)

    def forget_deltas(self) -> None:
        """For a search that has sent them. They stay if a plugin's processor could read them."""
        if not self._processors:
            self.deltas.clear()

    def append_sample(self, sample: Sample) -> Delta | None:
        return self._append(Sample(sample.token) if self._generation.logprobs is None else sample)


def describe(sample: Sample, tokenizer: Tokenizer, *, hide: bool = False) -> Token:
    """A token as events report it."""
    token, pieces = sample.token, tokenizer.pieces
    visible = not hide and token not in tokenizer.control_tokens
    if sample.logprob is None:
        return Token(token, pieces[token], None, (), visible)
    top = (Token(other, pieces[other], _finite(logprob)) for other, logprob in sample.top)
    return Token(token, pieces[token], _finite(sample.logprob), tuple(top), visible)


def _finite(logprob: float) -> float:
    return max(logprob, LOWEST_LOGPROB)

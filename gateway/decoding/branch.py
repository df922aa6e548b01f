"""One continuation of a prompt, with all the state that must fork with it."""

import copy
import secrets
import zlib
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, cast

import numpy as np

from gateway.decoding import sampler
from gateway.decoding.arrays import Bitmask, CacheKeys, Ids
from gateway.decoding.companions import LogitsWithCompanions
from gateway.decoding.draws import Draw, Sample, scored
from gateway.decoding.logits import LOWEST_LOGPROB, DeadEnd, Logits
from gateway.decoding.penalties import TokenCounts
from gateway.decoding.processors import (
    Annotator,
    Finisher,
    LogitsProcessor,
    MaskProcessor,
)
from gateway.decoding.stages import apply_stages, in_order
from gateway.decoding.token_list import TokenList
from gateway.errors import GatewayError
from gateway.events import Delta, Token
from gateway.generation import Generation, Sampling
from gateway.text.tokenizer import Tokenizer

_ROOT_IDS = count()
GREEDY, UNFILTERED = Sampling(temperature=0), Sampling()


class TextDecoder(Protocol):
    """Turns a branch's tokens into deltas: a detokenizer, or an output parser around one."""

    def push(self, token: Token, *, may_stop: bool, is_last: bool) -> bool: ...
    def release(self, *, everything: bool) -> Delta: ...
    def fork(self) -> Self: ...


Rejection: TypeAlias = tuple[tuple[int, ...], LogitsProcessor]
"""The tokens that were taken back at one position, and who rejected the last."""


class BranchState(NamedTuple):
    """All that appending changes. It shares nothing with the branch, and can be put back once."""

    deltas: list[Delta]
    text: TextDecoder
    counts: TokenCounts
    processors: list[LogitsProcessor]
    ids: TokenList[np.int32]
    keys: TokenList[np.int64]
    finish_reason: str | None
    reopened: bytes
    rejected: Rejection | None


class Branch:
    """Searches fork branches and append to them. The engine keeps the KV cache in step."""

    can_rewind = False
    """Whether processors may take tokens back. Outside a `Choice` they must mask instead."""
    reopened = b""
    """The end of the prompt that the reply has yet to write again. Its text is not reported."""
    _rejected: Rejection | None = None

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
        self._processors = in_order(processors)
        self._is_filtered = any(each.runs_at == "after_filters" for each in processors)
        self._only_masks = not self._is_filtered and all(
            isinstance(each, MaskProcessor) and not each.companion for each in processors
        )
        seed = generation.sampling.seed
        self._choice_key = secrets.randbits(64) if seed is None else seed % 2**64, 0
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
        twin._restore(self._save())
        return twin

    def random(self, name: str) -> np.random.Generator:
        """Its numbers depend only on `name`, the seed, the choice and the position."""
        key = *self._choice_key, len(self.output), 1 + zlib.crc32(name.encode())
        return np.random.default_rng(key)

    def process(self, logits: Logits) -> Logits:
        """`logits` after the bias, the penalties and every plugin's processor."""
        penalties = self._counts.penalties(len(self.output))
        if not (processors := self._processors):
            return penalties.apply(logits) if penalties else logits
        companions = logits.companions if isinstance(logits, LogitsWithCompanions) else None
        logits = apply_stages(["before_penalties"], processors, logits, companions, self)
        if isinstance(logits, DeadEnd):
            return logits
        logits, masked_by = penalties.apply(logits) if penalties else logits, None
        if self._rejected:
            tokens, rejecter = self._rejected
            logits = logits.shifted(np.array(tokens), np.full(len(tokens), -np.inf, np.float32))
            masked_by = rejecter.request_field
        return apply_stages(
            ["with_masks", "after_masks"], processors, logits, companions, self, masked_by
        )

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

    def _save(self) -> BranchState:
        return BranchState(
            self.deltas.copy(),
            self._text.fork(),
            self._counts.fork(),
            [processor.fork() for processor in self._processors],
            self._ids,
            self._keys,
            self.finish_reason,
            self.reopened,
            self._rejected,
        )

    def _restore(self, state: BranchState) -> None:
        self.deltas, self._text, self._counts, self._processors = state[:4]
        self._ids, self._keys, self.finish_reason, self.reopened, self._rejected = state[4:]
        self.ids = self._ids.array

    def _append(self, sample: Sample) -> Delta | None:
        token = sample.token
        is_end = token in self._end_tokens
        report, self._rejected = self._describe(sample), None
        report, verdict = self._consult(report) if self._processors else (report, None)
        if self.reopened:
            self.reopened = self.reopened[len(self._tokenizer.pieces[token]) :]
        self._ids, self._keys = self._ids.appended(token), self._keys.appended(token)
        self.ids = self._ids.array
        length = len(self.ids) - self.prompt_length
        verdict = verdict if length >= self._min_tokens else None
        is_last = is_end or length == self._max_tokens or verdict is not None
        met_stop = self._text.push(report, may_stop=length > self._min_tokens, is_last=is_last)
        if is_end or met_stop:
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason = verdict or "length"
        else:
            self._counts.add(token)
            for processor in self._processors:
                processor.advance(token)
        delta = self._text.release(everything=self.finish_reason is not None)
        if not delta.tokens:
            return None
        if len(delta.tokens) == length:
            delta = replace(delta, prompt_tokens=len(self._keys.array) - length)
        reason = self.finish_reason
        self.deltas.append(replace(delta, finish_reason=reason) if reason else delta)
        return self.deltas[-1]

    def _consult(self, token: Token) -> tuple[Token, str | None]:
        """The token with the processors' notes, and why one of them would end the branch there."""
        verdict = None
        for each in self._processors:
            if hasattr(each, "annotate") and (notes := cast("Annotator", each).annotate(token.id)):
                token = replace(token, notes={**(token.notes or {}), **notes})
            if hasattr(each, "finish_reason"):
                verdict = verdict or cast("Finisher", each).finish_reason(token.id)
        return token, verdict

    def _describe(self, sample: Sample) -> Token:
        report = describe(sample, self._tokenizer, hide=sample.token in self._end_tokens)
        return (
            replace(report, bytes=report.bytes[len(self.reopened) :]) if self.reopened else report
        )


class CoreBranch(Branch):
    """With what only the core may do to it. Every branch is one."""

    sequence_id: int | None = None
    """The engine's sequence that last held this branch, or the one that it was forked from."""
    awaited: Callable[[], Coroutine[Any, Any, None]] | None = None
    """Set while its choice needs a reviewer's answer, which this awaits."""

    @property
    def draw_key(self) -> tuple[int, ...]:
        return *self._choice_key, self.output_length

    @property
    def logprobs(self) -> int | None:
        return self._generation.logprobs

    @property
    def has_processors(self) -> bool:
        return bool(self._processors)

    @property
    def reviewers(self) -> list[LogitsProcessor]:
        return [each for each in self._processors if hasattr(each, "review_tokens")]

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

    def fork(self) -> Self:
        twin = super().fork()
        twin.awaited = None
        return twin

    def fork_choice(self, index: int) -> Self:
        twin = self.fork()
        twin._choice_key, twin.can_rewind = (self._choice_key[0], index), True
        return twin

    def for_draw(self, logits: Logits) -> tuple[Logits, Sampling]:
        """The row after every stage, and what is left for the draw to apply."""
        row, sampling = self.process(logits), self._generation.sampling
        if not self._is_filtered or isinstance(row, DeadEnd):
            return row, sampling
        companions = logits.companions if isinstance(logits, LogitsWithCompanions) else None
        row = Logits(sampler.after_filters(row.values, sampling))
        row = apply_stages(["after_filters"], self._processors, row, companions, self)
        return row, GREEDY if sampler.is_greedy(sampling) else UNFILTERED

    def report_of(self, token: int) -> Token:
        return self._describe(Sample(token))

    def report_of_an_end(self) -> Token:
        end = min(self._tokenizer.end_tokens, default=0)
        return Token(end, self._tokenizer.pieces[end], visible=False)

    def save(self) -> BranchState:
        return self._save()

    def go_back(self, earlier: BranchState, token: int, rejecter: LogitsProcessor) -> None:
        """To an earlier state, where it may then not choose `token`."""
        rejected = earlier.rejected[0] if earlier.rejected else ()
        self._restore(earlier._replace(rejected=((*rejected, token), rejecter)))

    def ids_with(self, tokens: Sequence[int]) -> Ids:
        return self._ids.extended(tokens).array if tokens else self.ids

    def ends_with(self, token: int) -> bool:
        return token in self._end_tokens

    def end_with_next_token(self) -> None:
        self._max_tokens = min(self._max_tokens, self.output_length + 1)

    def plan_draw(self, logits: Logits, key: tuple[int, ...], logprobs: int | None) -> Draw | None:
        """The next token, as a row of a batch. None if a processor needs the row's floats."""
        if not self._only_masks or self._rejected:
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

"""What is asked of Whisper about a window, and how each task becomes tokens and a search."""

import copy
from collections.abc import Callable, Generator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gateway import (
    Branch,
    Delta,
    Logits,
    LogitsProcessor,
    RequestError,
    Tokenizer,
    omit,
)
from gateway_speech.alignment import token_starts
from gateway_speech.languages import NAMES
from gateway_speech.loops import ends_in_a_loop

MOST_CONTEXT_TOKENS = 223
MULTILINGUAL_VOCABULARY = 51_865
ANNOTATION_MARKS = tuple(each.encode() for each in "[({*♪♫♬♩")


@dataclass(frozen=True)
class Detect:
    """Its language, and whether anyone speaks."""

    languages: tuple[str, ...] = ()
    """The candidates. None are all."""


@dataclass(frozen=True)
class Detected:
    chances: dict[str, float]
    """Of each language that is a candidate."""
    clarity: float
    """Of the likeliest of all languages. Music is in none."""
    no_speech: float

    @property
    def language(self) -> str:
        return max(self.chances, key=self.chances.__getitem__)


@dataclass(frozen=True)
class Decode:
    language: str
    translates: bool
    may_annotate: bool
    """Whether the model may write a note such as [Music], in place of inventing words."""
    is_whole: bool
    """Whether the window is the whole recording."""
    ends_loops: bool = True


@dataclass(frozen=True)
class Align:
    """When each token was said."""

    decode: Decode
    tokens: tuple[int, ...]
    frames: int


class Vocabulary:
    """One model's special tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, markers = tokenizer, tokenizer.markers
        self.start = markers["<|startoftranscript|>"]
        self.no_speech = markers.get("<|nospeech|>") or markers["<|nocaptions|>"]
        self._is_multilingual = len(tokenizer.pieces) >= MULTILINGUAL_VOCABULARY
        codes = NAMES if self._is_multilingual else ["en"]
        self.languages = {it: markers[f"<|{it}|>"] for it in codes if f"<|{it}|>" in markers}

    def prompt(self, task: Decode, context: str) -> tuple[int, ...]:
        markers, before = self._tokenizer.markers, list[int]()
        self.require_languages([task.language])
        if context.strip():
            ids = self._tokenizer.encode(f" {context.strip()}", control=False)
            if len(ids) > MOST_CONTEXT_TOKENS:
                omit("prompt.start")
            before = [markers["<|startofprev|>"], *ids[-MOST_CONTEXT_TOKENS:]]
        kind = markers["<|translate|>" if task.translates else "<|transcribe|>"]
        asked = [self.languages[task.language], kind] if self._is_multilingual else []
        return *before, self.start, *asked, markers["<|notimestamps|>"]

    def require_languages(self, codes: Sequence[str]) -> None:
        for code in codes:
            if code not in self.languages:
                message = f"language: this model does not know {NAMES[code].title()}."
                raise RequestError(message, param="language")

    def rules(self, task: Decode, *, has_format: bool) -> "Rules":
        if has_format:
            return Rules(self._markers, None)
        forbidden = self._markers if task.may_annotate else self._markers_and_marks
        end_token = self._tokenizer.markers["<|endoftext|>"]
        return Rules(forbidden, end_token if task.ends_loops else None)

    @cached_property
    def _markers(self) -> NDArray[np.intp]:
        return np.array(sorted({*self._tokenizer.markers.values()} - self._tokenizer.end_tokens))

    @cached_property
    def _markers_and_marks(self) -> NDArray[np.intp]:
        pieces = enumerate(self._tokenizer.pieces)
        marks = [token for token, piece in pieces if piece.lstrip().startswith(ANNOTATION_MARKS)]
        return np.union1d(self._markers, marks)


@dataclass
class Rules(LogitsProcessor):
    forbidden: NDArray[np.intp]
    end_token: int | None
    """With one, a loop ends at once. That costs its beam nothing, so the loop is seen."""

    def apply(self, logits: NDArray[np.float32], branch: Branch) -> None:
        if self.end_token is not None and ends_in_a_loop(branch.output.tolist()):
            logits[:] = -np.inf
            logits[self.end_token] = 0
        else:
            logits[self.forbidden] = -np.inf

    def fork(self) -> Self:
        return self


@dataclass(frozen=True)
class Detection:
    """A search that reads its answers from the first row."""

    task: Detect
    vocabulary: Vocabulary
    width = 1

    def run(
        self, root: Branch, logits: Logits, emit: Callable[[Delta], None]
    ) -> Generator[Sequence[Branch], list[Logits], None]:
        known = self.vocabulary.languages
        scores = {code: logits.logprob(token) for code, token in known.items()}
        found = Detected(
            chances=_shares({code: scores[code] for code in self.task.languages or known}),
            clarity=max(_shares(scores).values()),
            no_speech=float(np.exp(logits.logprob(self.vocabulary.no_speech))),
        )
        emit(Delta(finish_reason="stop", extra={"detected": asdict(found)}))
        yield from ()


def _shares(logprobs: dict[str, float]) -> dict[str, float]:
    total = np.logaddexp.reduce([*logprobs.values()])
    return {code: float(np.exp(logprob - total)) for code, logprob in logprobs.items()}


class Dictation(LogitsProcessor):
    """Says which tokens an alignment will append, so that the engine feeds them together."""

    def __init__(self, tokens: tuple[int, ...]) -> None:
        self._left = tokens

    def forced(self) -> Sequence[int]:
        return self._left

    def advance(self, token: int) -> None:
        self._left = self._left[1:]

    def fork(self) -> Self:
        return copy.copy(self)


@dataclass(frozen=True)
class Alignment:
    """A search that follows a known text, and sees where the model listens for each token."""

    task: Align
    width = 1

    def run(
        self, root: Branch, logits: Logits, emit: Callable[[Delta], None]
    ) -> Generator[Sequence[Branch], list[Logits], None]:
        scores = [logits.alignment()]
        for token in self.task.tokens:
            if not root.finish_reason:
                root.append(token, None)
            if not root.finish_reason:
                [logits] = yield [root]
            scores.append(logits.alignment())
        starts = token_starts(np.array(scores)[..., : self.task.frames])
        emit(Delta(finish_reason="stop", extra={"starts": starts}))

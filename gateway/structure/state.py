"""Where a reply is in its outline. The masks and the splitting of the text both go by this."""

from collections.abc import Generator, Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from gateway.outline import Alternative, Outline
from gateway.structure.heads import Heads
from gateway.structure.quoting import Quoting
from gateway.structure.symbols import BLANKS, to_symbols
from gateway.text.detokenizer import overlap
from gateway.text.tokenizer import Tokenizer

# Templates set their markers apart with up to this many line breaks, which belong to no text.
MOST_BREAKS = 2
LONGEST_TRAIL = 32
ENDS_ALTERNATIVE = "outline.ends_alternative"
"""A token's note, by which the mask has the parser call `end_alternative`."""


class Stage(Enum):
    OPENING = auto()
    """The aside may yet begin."""
    ASIDE = auto()
    GAP = auto()
    """The line breaks after the aside."""
    START = auto()
    """An alternative may yet take the whole answer's place."""
    ANSWER = auto()
    HEAD = auto()
    """A trigger has come in free text, and may yet prove to be only text."""
    ALTERNATIVE = auto()
    TRAIL = auto()
    """A tentative alternative is whole, and only padding has followed it."""


class Span(NamedTuple):
    size: int
    part: str | None = None
    """The name of the aside or the alternative."""
    is_text: bool = True
    """False for the aside's markers, and for padding."""
    meaning: bytes | None = None
    """What stands in the place of its text."""


class TentativeCall(NamedTuple):
    alternative: Alternative
    heads: Heads
    otherwise: Stage
    breaks: int
    """Those held before the trigger. They are padding only if the alternative begins."""


class Tentative(NamedTuple):
    """An alternative within the aside or a quotation. It counts only if the reply ends with it."""

    start: tuple[Span, ...]
    """What its first symbols will be if it does."""
    otherwise: Stage
    size: int = 0
    """How many of the held symbols are its own, once it is whole."""


class ParserState:
    """Its state is immutable, so a shallow copy is a fork."""

    def __init__(self, outline: Outline, tokenizer: Tokenizer) -> None:
        self._outline, self._tokenizer = outline, tokenizer
        self._heads = {it.name: Heads(it.heads, tokenizer) for it in outline.alternatives}
        aside = outline.aside
        self._aside = aside.name if aside else None
        self._opening = to_symbols(aside.opening, tokenizer) if aside else ""
        self._closing = to_symbols(aside.closing, tokenizer) if aside else ""
        self._bypass = to_symbols(aside.bypass, tokenizer) if aside and aside.bypass else None
        self._triggers = {
            to_symbols(trigger, tokenizer): each
            for each in outline.alternatives
            for trigger in each.triggers
        }
        self._frames = [to_symbols(frame, tokenizer) for frame in outline.frames]
        self._interruptions = {
            to_symbols(start, tokenizer): each
            for each in outline.alternatives
            for start in each.ends_aside
        }
        self._later = [
            trigger
            for trigger, each in self._triggers.items()
            if outline.allows_any_text and not each.at_start
        ]
        self._later += self._frames if outline.allows_any_text else []
        self.stage = Stage.START if not aside else Stage.ASIDE if aside.is_open else Stage.OPENING
        self.alternative: Alternative | None = None
        self.begun: str | None = None
        """If the last symbols ended the aside, its gap or a trigger: the text of what follows."""
        self.trial: TentativeCall | None = None
        self.tentative: Tentative | None = None
        self.has_head = False
        """Whether the trial has a whole head, so that all but more of its word would begin it."""
        self.held = ""
        """The symbols that may yet prove to be part of a marker."""
        self._quoting = Quoting()
        self._breaks = MOST_BREAKS  # How many may still be dropped, at this stage's start.

    def read(self, symbols: str) -> list[Span]:
        """What the symbols that are now settled belong to, in order."""
        self.held, self.begun, self.has_head = self.held + symbols, None, False
        spans: list[Span] = []
        stage = None
        while stage is not self.stage:  # A frame leads to the gap, so it changes the stage too.
            stage = self.stage
            spans += self._settle()
        return spans

    def end_alternative(self) -> None:
        """The next symbols are no part of the tentative alternative. Only its grammar can tell."""
        assert self.tentative
        self.stage, self.tentative = Stage.TRAIL, self.tentative._replace(size=len(self.held))

    def flush(self, *, is_cut: bool) -> list[Span]:
        """At the reply's end, half a marker is text."""
        if self.tentative and self.alternative:
            size = self.tentative.size or len(self.held)
            if is_cut:
                return [self._take(len(self.held), self._part_at(self.tentative.otherwise))]
            own = Span(size - sum(it.size for it in self.tentative.start), self.alternative.name)
            self._take(size)
            return [*self.tentative.start, own, self._take(len(self.held), is_text=False)]
        if self.is_in_aside:
            return [self._take(len(self.held), self._aside)]
        return [self._take(len(self.held), is_text=self._outline.may_answer)]

    @property
    def is_in_aside(self) -> bool:
        return (self.trial.otherwise if self.trial else self.stage) is Stage.ASIDE

    def rests_of_heads(self) -> list[str]:
        return self.trial.heads.rests(self.held[self.trial.breaks :]) if self.trial else []

    def sought(self) -> list[str]:
        """The markers that count wherever they appear."""
        if self.is_in_aside:
            return [self._closing, *self._interruptions]
        return [] if self.stage in (Stage.ALTERNATIVE, Stage.TRAIL) else self._later

    def awaited(self) -> list[str]:
        """For each marker that the held symbols may be the start of, the rest of it."""
        rests = [each[size:] for each in self.sought() if (size := overlap(self.held, each))]
        if self.stage in (Stage.OPENING, Stage.GAP, Stage.START):
            rests += _rests(self.held, self._triggers)
        return rests + self.rests_of_frames()

    def rests_of_frames(self) -> list[str]:
        """What would complete a frame, where no part has begun."""
        is_between = self.stage in (Stage.OPENING, Stage.GAP, Stage.START)
        return _rests(self.held, self._frames) if is_between else []

    def rest_of_aside_marker(self) -> str:
        """What would open the aside at once, or close it."""
        if self.stage is Stage.OPENING:
            return next(iter(_rests(self.held, [self._opening])), "")
        return self._closing[overlap(self.held, self._closing) :]

    def _settle(self) -> Iterator[Span]:
        match self.stage:
            case Stage.OPENING:
                blank = min(len(self.held) - len(self.held.lstrip(" \n")), MOST_BREAKS)
                if self.held.startswith(self._opening, blank):
                    yield self._take(blank + len(self._opening), self._aside, is_text=False)
                    self.stage = Stage.ASIDE
                elif self._bypass and self.held.startswith(self._bypass, blank):
                    yield self._take(blank + len(self._bypass), is_text=False)
                    self.stage = Stage.GAP
                elif not _rests(self.held[blank:], [self._opening, self._bypass or ""]):
                    self.stage = Stage.START
            case Stage.ASIDE:
                yield self._take_breaks(self._aside)
                marker, breaks = yield from self._seek(self._aside)
                if marker == self._closing:
                    yield self._pass(breaks + len(marker), self._aside)
                elif marker:
                    yield from self._begin(self._interruptions[marker], breaks)
            case Stage.GAP:
                yield self._take_breaks(None)
                self.begun = self.held
                self.stage = Stage.GAP if self._breaks else Stage.START
            case Stage.START:
                yield from self._start()
            case Stage.ANSWER:
                marker, breaks = yield from self._seek(None)
                if marker and marker in self._frames:
                    yield self._pass(breaks + len(marker), None)
                elif marker:
                    yield from self._begin(self._triggers[marker], breaks)
            case Stage.HEAD if self.trial:
                yield from self._try(self.trial)
            case Stage.ALTERNATIVE if self.alternative and not self.tentative:
                yield self._take(len(self.held), self.alternative.name)
            case Stage.TRAIL if self.tentative and not self._is_padding(self.tentative):
                size, self.stage = self.tentative.size, self.tentative.otherwise
                self.tentative = self.alternative = None
                yield self._take_text(size, self._part_at(self.stage))

    def _start(self) -> Iterator[Span]:
        # Where every part has a frame, the aside may come after one, or come again.
        openings = [self._opening] if self._frames and self._opening else []
        if frame := next(filter(self.held.startswith, self._frames), None):
            yield self._pass(len(frame), None)
        elif any(map(self.held.startswith, openings)):
            yield self._take(len(self._opening), self._aside, is_text=False)
            self.stage, self._breaks = Stage.ASIDE, MOST_BREAKS
        elif trigger := next(filter(self.held.startswith, self._triggers), None):
            yield from self._begin(self._triggers[trigger], 0)
        elif not _rests(self.held, [*self._triggers, *self._frames, *openings]):
            self.stage = Stage.ANSWER

    def _pass(self, size: int, part: str | None) -> Span:
        self.stage, self._breaks = Stage.GAP, MOST_BREAKS
        return self._take(size, part, is_text=False)

    def _seek(self, part: str | None) -> Generator[Span, None, tuple[str | None, int]]:
        """Settles the text up to a marker. Returns that if whole, and the breaks before it."""
        held, markers = self.held, self.sought()
        found = [(at, marker) for marker in markers if (at := held.find(marker)) >= 0]
        partial = max((overlap(held, marker) for marker in markers), default=0)
        start, marker = min(found, default=(len(held) - partial, None))
        breaks = min(start - len(held[:start].rstrip("\n")), MOST_BREAKS) if markers else 0
        yield self._take_text(start - breaks, part)
        return marker, breaks

    def _begin(self, alternative: Alternative, breaks: int) -> Iterator[Span]:
        if alternative.heads and (self.is_in_aside or self._outline.allows_any_text):
            otherwise = Stage.ASIDE if self.is_in_aside else Stage.ANSWER
            self.trial = TentativeCall(
                alternative, self._heads[alternative.name], otherwise, breaks
            )
            self.stage = Stage.HEAD
        else:
            self.begun = self.held[breaks:]
            yield from self._commit(alternative, breaks)

    def _commit(self, alternative: Alternative, breaks: int, *head: Span) -> Iterator[Span]:
        otherwise = Stage.ASIDE if self.is_in_aside else Stage.ANSWER
        start = Span(breaks, self._part_at(otherwise), is_text=False), *head
        if otherwise is Stage.ASIDE or self._quoting.is_open:
            self.tentative = Tentative(start, otherwise)
        else:
            self._take(sum(span.size for span in start))
            yield from start
        self.stage, self.alternative, self.trial = Stage.ALTERNATIVE, alternative, None

    def _is_padding(self, tentative: Tentative) -> bool:
        """Whether all that has followed it only closes the quotation, or the aside."""
        trail = self.held[tentative.size :]
        rest = trail.lstrip(BLANKS + "`~")
        if tentative.otherwise is Stage.ASIDE and self._outline.allows_any_text:
            is_closing = self._closing.startswith(rest)
            rest = "" if is_closing else rest.removeprefix(self._closing).lstrip(BLANKS)
        return not rest and len(trail) <= LONGEST_TRAIL + len(self._closing)

    def _part_at(self, stage: Stage) -> str | None:
        return self._aside if stage is Stage.ASIDE else None

    def _try(self, trial: TentativeCall) -> Iterator[Span]:
        symbols, part = self.held[trial.breaks :], self._aside if self.is_in_aside else None
        if head := trial.heads.found_in(symbols):
            self.begun = to_symbols(head.meaning, self._tokenizer) + symbols[head.size :]
            self.has_head = head.size == len(symbols)
            if not self.has_head:
                name = trial.alternative.name
                first = Span(1, name, meaning=head.meaning.encode())
                rest = Span(head.size - 1, name, is_text=False)
                yield from self._commit(trial.alternative, trial.breaks, first, rest)
        elif not self.rests_of_heads():
            yield self._take_text(trial.breaks + 1, part)
            self.stage, self.trial = trial.otherwise, None

    def _take_text(self, size: int, part: str | None) -> Span:
        if self._triggers and not part:
            self._quoting = self._quoting.after(self.held[:size])
        return self._take(size, part)

    def _take_breaks(self, part: str | None) -> Span:
        count = min(len(self.held) - len(self.held.lstrip("\n")), self._breaks)
        self._breaks = 0 if count < len(self.held) else self._breaks - count
        return self._take(count, part, is_text=False)

    def _take(self, size: int, part: str | None = None, *, is_text: bool = True) -> Span:
        self.held = self.held[size:]
        return Span(size, part, is_text)


def _rests(start: str, markers: Iterable[str]) -> list[str]:
    return [marker[len(start) :] for marker in markers if marker.startswith(start)]

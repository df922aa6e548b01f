"""What is asked of both sides, and how their answers are checked."""

import json
import re
import time
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import cycle, islice
from pydoc_data.topics import topics
from typing import Any

import jsonschema
import numpy as np

from benchmarks.peers.checks import Referee
from benchmarks.racing import Answer
from tests.support.schemas import record, response_format
from tests.support.server import user

ONE, EIGHT = "llama-server", "llama-server, 8 slots"
INVOICE = record(
    customer_name={"type": "string", "maxLength": 20},
    total_amount={"type": "integer", "minimum": 1, "maximum": 999},
    currency_code={"enum": ["USD", "EUR", "GBP"]},
    payment_status={"enum": ["paid", "pending", "overdue"]},
    is_recurring={"type": "boolean"},
)
ENDINGS = (" and that is all.", " but not in this case.", " as it was before.", " or so they say.")


def exactly(count):
    return {"temperature": 0, "min_tokens": count, "max_tokens": count}


@dataclass
class Race:
    """`make` gives a fresh task. That takes a contestant and its side, and gives answers."""

    name: str
    peer: str
    make: Any
    target: float | None = None
    ours: str = "gateway"
    by_gap: bool = False
    """Compares the longest wait of the first stream for a token, and not the whole time."""
    disputed: int = 0
    in_passes: list = field(default_factory=list)
    gaps: tuple = field(default_factory=lambda: ([], []))
    seconds: tuple = field(default_factory=lambda: ([], []))
    tokens: tuple = field(default_factory=lambda: ([], []))
    first_tokens: tuple = field(default_factory=lambda: ([], []))

    def run(self, contestants, *, ours_first):
        (task, check), answers = self.make(), [None, None]
        for side in (0, 1) if ours_first else (1, 0):
            contestant = contestants[name := (self.ours, self.peer)[side]]
            if name == "gateway":
                contestant.seconds_in_passes()
            began = time.perf_counter()
            answers[side] = task(contestant, side)
            self.seconds[side].append(time.perf_counter() - began)
            if name == "gateway":
                self.in_passes.append(contestant.seconds_in_passes() / self.seconds[side][-1])
            self.tokens[side].append(sum(each.tokens for each in answers[side]))
            self.first_tokens[side].extend(filter(None, (it.first_token for it in answers[side])))
            self.gaps[side].append(answers[side][0].longest_gap)
            contestants.note_memory()
        if not check(*answers):
            self.disputed += 1
            print(f"{self.name}: the answers are wrong, or differ from {self.peer}'s: {answers}")

    @property
    def ratios(self):
        """Of the times for the same task."""
        ours, theirs = self.gaps if self.by_gap else self.seconds
        return np.divide(theirs, ours)


class Workloads:
    def __init__(self, contestants):
        self._tokenizer = contestants.reference.tokenizer
        self._referee = Referee(contestants.reference, contestants.quantization)
        # English that every Python has.
        paragraphs = (" ".join(it.split()) for text in topics.values() for it in text.split("\n\n"))
        prose = dict.fromkeys(it for it in paragraphs if re.fullmatch(r"[A-Za-z ,.;()-]{150,}", it))
        self._ids = cycle(self._tokenizer.encode(" ".join(prose), verbose=False))
        self._numbers = iter(range(1000, 10**6))

    def main_races(self):
        streams = self._streams
        return [
            Race("one stream, greedy", ONE, streams([32], 64), 1.0),
            Race("one stream, top-p", ONE, streams([32], 64, temperature=1, top_p=0.9), 1.15),
            Race("one stream, 5 logprobs", ONE, streams([32], 64, logprobs=5), 1.15),
            Race("eight streams", EIGHT, streams([32] * 8, 48), 1.0),
            Race("eight streams, short prompts", EIGHT, streams([8] * 8, 48), 1.0),
            Race("n=4 after 200 tokens", EIGHT, streams([200], 48, n=4, temperature=1), 1.0),
            Race("a five-field record", ONE, self._record, 2.0),
            Race("quoting 300 tokens", ONE, self._quotation, 1.5),
            self._beams(),
        ]

    def other_races(self):
        """These would take an hour on the main table's model."""
        streams = self._streams
        return [
            Race("eight streams", EIGHT, streams([32] * 8, 48), 1.0),
            Race("eight streams, short prompts", EIGHT, streams([8] * 8, 48), 1.0),
            Race("quoting 300 tokens", "llama-server, speculating", self._quotation),
            Race("drafts that miss", "gateway, not speculating", self._misses, 0.97),
            Race("scoring four endings", "transformers", self._endings, 3.0),
            Race("scoring four endings", "llama-cpp-python", self._endings),
            self._beams(),
            Race("torch, one stream", "transformers", streams([32], 32), 1.3, "gateway on torch"),
            Race(
                "torch, eight streams",
                "transformers",
                streams([8, 16, 24, 32, 48, 64, 96, 128], 32),
                1.3,
                "gateway on torch",
            ),
            Race("a prompt of 2,000 tokens", ONE, streams([2000], 32)),
            Race("eighty streams", EIGHT, streams([8] * 80, 8)),
            Race(
                "a stream's longest pause beside 2,000 tokens",
                "llama-server, 2 slots",
                streams([32, 2000], 64, stagger=0.3),
                by_gap=True,
            ),
        ]

    def _beams(self):
        make = self._streams([200], 32, use_beam_search=True, best_of=4)
        return Race("4 beams after 200 tokens", "transformers", make, 4.0)

    def _fresh(self, length):
        """It begins with a number of its own, so that no cache has it."""
        start = self._tokenizer.encode(f"{next(self._numbers)}"[::-1])
        return start + list(islice(self._ids, length - len(start)))

    def _streams(self, lengths, count, stagger=None, **fields):
        def make():
            prompts = list(map(self._fresh, lengths))
            bodies = [exactly(count) | fields | {"prompt": each} for each in prompts]
            timing = {"stagger": stagger} if stagger else {}

            def check(ours, theirs):
                is_whole = all(each.tokens == count * fields.get("n", 1) for each in ours + theirs)
                return is_whole and self._are_right(prompts, ours, theirs, fields)

            return (lambda contestant, _: contestant.ask(bodies, **timing)), check

        return make

    def _are_right(self, prompts, ours, theirs, fields):
        referee, texts = self._referee, [each.text for each in ours + theirs]
        if "best_of" in fields:
            return referee.is_as_likely(*prompts, *texts)
        if "top_p" in fields:
            return referee.is_in_nucleus(prompts * 2, texts, fields["top_p"])
        sides = (texts[: len(ours)], texts[len(ours) :])
        return "temperature" in fields or all(referee.is_greedy(prompts, it) for it in sides)

    def _record(self):
        body = {"messages": user(f"Write invoice {next(self._numbers)} as JSON."), "temperature": 0}
        body |= response_format(INVOICE)
        is_valid = jsonschema.Draft202012Validator(INVOICE).is_valid
        return (
            lambda contestant, _: contestant.ask([body]),
            lambda ours, theirs: all(is_valid(json.loads(each.text)) for each in ours + theirs),
        )

    def _quotation(self):
        encode, ids = self._tokenizer.encode, self._fresh(300)
        prompt = encode("The text:\n") + ids + encode("\n\nThe same text again, word for word:\n")
        body = exactly(len(ids) - 12) | {"prompt": prompt + ids[:12]}
        wanted = self._tokenizer.decode(ids[12:])
        return (
            lambda contestant, _: contestant.ask([body]),
            lambda ours, theirs: all(
                SequenceMatcher(None, each.text.split(), wanted.split(), False).ratio() > 0.9
                for each in ours + theirs
            ),
        )

    def _misses(self):
        body = {"prompt": self._fresh(32), **exactly(96), "temperature": 1, "seed": 1}

        def task(contestant, side):
            return contestant.ask([body | {"prompt_lookup": not side, "cache_salt": str(side)}])

        return task, lambda ours, theirs: ours[0].tokens == theirs[0].tokens

    def _endings(self):
        # Without a BOS token, llama-cpp-python's server gives each token the next one's row.
        context = self._tokenizer.bos_token + self._tokenizer.decode(self._fresh(299))
        texts = [context + ending for ending in ENDINGS]
        prompts = list(map(self._tokenizer.encode, texts))

        def task(contestant, _):
            scores = contestant.score(prompts, texts)
            return [
                Answer(score, len(ids), None) for score, ids in zip(scores, prompts, strict=True)
            ]

        def check(ours, theirs):
            scores = ([it.text for it in side] for side in (ours, theirs))
            return np.allclose(*scores, atol=2 * self._referee.tolerance)

        return task, check

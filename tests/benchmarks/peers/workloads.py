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

from tests.benchmarks.racing import Answer
from tests.support.schemas import record, response_format
from tests.support.server import user

ONE, EIGHT = "llama-server", "llama-server, 8 slots"
GREEDY = {"temperature": 0, "ignore_eos": True}
INVOICE = record(
    customer_name={"type": "string", "maxLength": 20},
    total_amount={"type": "integer", "minimum": 1, "maximum": 999},
    currency_code={"enum": ["USD", "EUR", "GBP"]},
    payment_status={"enum": ["paid", "pending", "overdue"]},
    is_recurring={"type": "boolean"},
)
ENDINGS = (" and that is all.", " but not in this case.", " as it was before.", " or so they say.")


@dataclass
class Race:
    """`make` gives a fresh task. That takes a contestant and its side, and gives answers."""

    name: str
    peer: str
    make: Any
    target: float | None = None
    ours: str = "gateway"
    disputed: int = 0
    seconds: tuple = field(default_factory=lambda: ([], []))
    tokens: tuple = field(default_factory=lambda: ([], []))
    first_tokens: tuple = field(default_factory=lambda: ([], []))

    def run(self, contestants, *, ours_first):
        (task, check), answers = self.make(), [None, None]
        for side in (0, 1) if ours_first else (1, 0):
            contestant, began = contestants[(self.ours, self.peer)[side]], time.perf_counter()
            answers[side] = task(contestant, side)
            self.seconds[side].append(time.perf_counter() - began)
            self.tokens[side].append(sum(each.tokens for each in answers[side]))
            self.first_tokens[side].extend(filter(None, (it.first_token for it in answers[side])))
            contestants.note_memory()
        if not check(*answers):
            self.disputed += 1
            print(f"{self.name}: the answers are wrong, or differ from {self.peer}'s: {answers}")

    @property
    def ratios(self):
        """Of the times for the same task."""
        return np.divide(self.seconds[1], self.seconds[0])


class Workloads:
    def __init__(self, contestants):
        self._tokenizer = contestants.reference.tokenizer
        # English that every Python has.
        paragraphs = (" ".join(it.split()) for text in topics.values() for it in text.split("\n\n"))
        prose = dict.fromkeys(it for it in paragraphs if re.fullmatch(r"[A-Za-z ,.;()-]{150,}", it))
        self._ids = cycle(self._tokenizer.encode(" ".join(prose), verbose=False))
        self._numbers = iter(range(1000, 10**6))

    def races(self):
        streams = self._streams
        return [
            Race("one stream, greedy", ONE, streams([32], 96), 1.0),
            Race("one stream, top-p", ONE, streams([32], 96, temperature=1, top_p=0.9), 1.15),
            Race("one stream, 5 logprobs", ONE, streams([32], 96, logprobs=5), 1.15),
            Race("eight streams", EIGHT, streams([32] * 8, 48), 1.0),
            Race("n=4 after 200 tokens", EIGHT, streams([200], 48, n=4, temperature=1), 1.0),
            Race("a five-field record", ONE, self._record, 2.0),
            Race("quoting 300 tokens", ONE, self._quotation, 1.5),
            Race("quoting 300 tokens", "llama-server, speculating", self._quotation),
            Race("drafts that miss", "gateway, not speculating", self._misses, 0.97),
            Race("scoring four endings", "transformers", self._endings, 3.0),
            Race("scoring four endings", "llama-cpp-python", self._endings),
            Race(
                "4 beams after 200 tokens",
                "transformers",
                streams([200], 32, use_beam_search=True, best_of=4),
                4.0,
            ),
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
        ]

    def _fresh(self, length):
        """It begins with a number of its own, so that no cache has it."""
        start = self._tokenizer.encode(f"{next(self._numbers)}"[::-1])
        return start + list(islice(self._ids, length - len(start)))

    def _streams(self, lengths, count, **fields):
        def check(ours, theirs):
            # Greedy texts may part at a near-tie, since batches round differently.
            alike = [a.text[:6] == b.text[:6] for a, b in zip(ours, theirs, strict=True)]
            is_whole = all(each.tokens == count * fields.get("n", 1) for each in ours + theirs)
            return is_whole and (
                "temperature" in fields or "best_of" in fields or np.mean(alike) >= 0.8
            )

        def make():
            usual = GREEDY | {"max_tokens": count} | fields
            bodies = [usual | {"prompt": self._fresh(length)} for length in lengths]
            return (lambda contestant, _: contestant.ask(bodies)), check

        return make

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
        body = GREEDY | {
            "prompt": prompt + ids[:12],
            "max_tokens": len(ids) - 12,
            "prompt_lookup": True,
        }
        wanted = self._tokenizer.decode(ids[12:])
        return (
            lambda contestant, _: contestant.ask([body]),
            lambda ours, theirs: all(
                SequenceMatcher(None, each.text.split(), wanted.split(), False).ratio() > 0.9
                for each in ours + theirs
            ),
        )

    def _misses(self):
        body = {"prompt": self._fresh(32), "max_tokens": 96, "ignore_eos": True, "seed": 1}

        def task(contestant, side):
            return contestant.ask([body | {"prompt_lookup": not side, "cache_salt": str(side)}])

        return task, lambda ours, theirs: ours[0].tokens == theirs[0].tokens

    def _endings(self):
        context = self._tokenizer.decode(self._fresh(300))
        texts = [context + ending for ending in ENDINGS]
        prompts = list(map(self._tokenizer.encode, texts))

        def task(contestant, _):
            scores = contestant.score(prompts, texts)
            return [
                Answer(score, len(ids), None) for score, ids in zip(scores, prompts, strict=True)
            ]

        def check(ours, theirs):
            return np.allclose([it.text for it in ours], [it.text for it in theirs], atol=0.25)

        return task, check

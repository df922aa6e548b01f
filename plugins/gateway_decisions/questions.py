"""How a question is put to a model, and the answer that its labels' probabilities make.

Options are listed under letters, so a long one costs nothing and two that begin alike do not
compete. Models favour some places in a list, so it is put in both orders and the two are averaged.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from string import ascii_uppercase
from typing import TypeAlias

import numpy as np

from gateway_decisions.request import Choice, Json, Predicate, Question

Labels: TypeAlias = tuple[tuple[str, ...], ...]
"""For each option, the ways to write its label."""

YES_OR_NO = ("Yes", " Yes", "yes"), ("No", " No", "no")


@dataclass(frozen=True)
class Wording:
    text: str
    """It follows the question's own instructions."""
    labels: Labels
    """In the order of the request's options."""


@dataclass(frozen=True)
class Scores:
    logprobs: Sequence[float]
    """Those of one wording's labels."""
    ceiling: float = -math.inf
    """The most for a label that a remote server did not report, and so has minus infinity."""


def wordings_of(question: Question) -> list[Wording]:
    if isinstance(question, Predicate):
        return [Wording("Answer Yes or No.", YES_OR_NO)]
    if isinstance(question, Choice):
        named = [(_shown(it.value), it.description) for it in question.choices]
    else:
        named = [(it.label, it.description) for it in question.levels]
    # On one line each, so that no option's text can pass for another option.
    options = [" ".join(": ".join(filter(None, each)).split()) for each in named]
    width = 1 if len(options) <= len(ascii_uppercase) else 2
    letters = [*map("".join, product(ascii_uppercase, repeat=width))][: len(options)]
    wordings = []
    for step in (1, -1):
        lines = (f"{letter}. {it}\n" for letter, it in zip(letters, options[::step], strict=True))
        labels = tuple((it, f" {it}") if width == 1 else (it,) for it in letters[::step])
        wordings.append(Wording(f"{''.join(lines)}Answer with the letter.", labels))
    return wordings


def answer_to(question: Question, scores: Sequence[Scores]) -> Json:
    """From the scores of each wording. `at_most` marks a probability that is only a lower bound."""
    if not (scores := [each for each in scores if max(each.logprobs) > -math.inf]):
        return {"type": "refusal", "name": question.name}
    rows, ceilings = np.array([it.logprobs for it in scores]), [[it.ceiling] for it in scores]
    totals = np.logaddexp.reduce(rows, axis=1, keepdims=True)
    known, if_missing = np.exp(rows - totals), np.exp(ceilings - np.logaddexp(totals, ceilings))
    chances = known.mean(axis=0).tolist()
    bounds = np.where(np.isfinite(rows), known, if_missing).mean(axis=0).tolist()
    reported = [
        {"probability": chance} | ({"at_most": bound} if bound > chance else {})
        for chance, bound in zip(chances, bounds, strict=True)
    ]
    answer: Json = {"type": question.type, "name": question.name}
    if isinstance(question, Predicate):
        least = {"at_least": 1 - bounds[1]} if "at_most" in reported[1] else {}
        return answer | reported[0] | least
    if isinstance(question, Choice):
        options: list[Json] = [{"value": each.value} for each in question.choices]
        answer["choice"] = question.choices[int(np.argmax(chances))].value
    else:
        options = [{"label": it.label, "value": at} for at, it in enumerate(question.levels)]
        answer["score"] = sum(at * chance for at, chance in enumerate(chances))
    listed = [option | own for option, own in zip(options, reported, strict=True)]
    return answer | {"confidence": max(chances), "probabilities": listed}


def _shown(value: str | bool) -> str:
    """A text that spells a boolean is another option than that boolean."""
    return value if isinstance(value, str) and value not in ("true", "false") else json.dumps(value)

"""A value's probability, from the alternatives to each of the tokens that spell it."""

import json
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

ENDINGS = b" ,}])<\r\n\t"  # Of a value that has no quotes.
LEAST_DOUBT = 0.01


@dataclass(frozen=True)
class Step:
    chosen: bytes
    alternatives: Sequence[tuple[bytes, float]]
    """With the chosen one."""


class Steps:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self.text = b"".join(step.chosen for step in steps)
        self._starts = [0, *accumulate(len(step.chosen) for step in steps)]

    def describe(
        self, start: int, own: bytes, options: Mapping[bytes, Any]
    ) -> dict[str, Any] | None:
        """`own` is the spelling at `start`. None if the reply ended before the value did."""
        if not _is_whole(self.text[start : start + len(own) + 1], own):
            return None
        shares, shared = self._shares(start, own, [*options] if own in options else [own])
        result: dict[str, Any] = {"probability": min(shares[own], 1)}
        if shared[own] > LEAST_DOUBT:
            result["at_most"] = min(shares[own] + shared[own], 1)
        if own in options and len(options) > 1:
            result["options"] = [
                {"value": value}
                | (
                    {"probability": None, "at_most": min(shares[it] + shared[it], 1)}
                    if shared[it] > LEAST_DOUBT
                    else {"probability": min(shares[it], 1)}
                )
                for it, value in options.items()
                if it != own
            ]
        return result

    def _shares(
        self, start: int, own: bytes, spellings: list[bytes]
    ) -> tuple[dict[bytes, float], dict[bytes, float]]:
        """What is each spelling's for sure, and what it shares with others that begin alike."""
        shares, shared = (
            defaultdict[bytes, float](float, {own: 1.0}),
            defaultdict[bytes, float](float),
        )
        for said, groups in reversed(list(self._groups(start, own, spellings))):
            if len(spellings) > 1:  # The rest lead to no option, or to a second spelling of one.
                del groups[()]
            total = (sum(groups.values()) if len(spellings) > 1 else 1) or 1
            # A token that leaves the same options open as the chosen one should go on as it did.
            onward = groups.pop(said, 0.0) / total
            known = {it: share * onward for it, share in shares.items()}
            shares = defaultdict(float, known)
            shared = defaultdict(float, {it: share * onward for it, share in shared.items()})
            for group, mass in groups.items():
                if len(group) == 1:
                    shares[group[0]] += mass / total
                else:
                    shared.update({it: shared[it] + mass / total for it in group})
        return shares, shared

    def _groups(
        self, start: int, own: bytes, spellings: list[bytes]
    ) -> Iterator[tuple[tuple[bytes, ...], Any]]:
        """At each step, the spellings that its token leaves open, and the mass of each such set."""
        is_free = len(spellings) == 1
        for at in range(bisect_right(self._starts, start) - 1, len(self._steps)):
            step, begin = self._steps[at], self._starts[at]
            lead, before = self.text[begin:start], self.text[start:begin]
            groups: Any = Counter()
            for piece, chance in step.alternatives:
                text = before + piece[len(lead) :]
                counts = piece.startswith(lead) and (
                    not is_free or piece == step.chosen or _is_whole(text, own)
                )
                groups[tuple(it for it in spellings if counts and _may_be(text, it))] += chance
            said = before + step.chosen[len(lead) :]
            spellings = [it for it in spellings if _may_be(said, it)]
            yield tuple(spellings), groups
            if _is_whole(said, own) or (not is_free and len(spellings) == 1):
                return


def spelt_like(own: bytes, value: Any, other: Any) -> bytes:
    """`other`, in the notation in which `value` is `own`."""
    is_python = own in (b"True", b"False", b"None")
    if is_python or (isinstance(value, str) and not own.startswith(b'"')):
        return str(other).encode()
    return json.dumps(other, ensure_ascii=False).encode(errors="replace")


def _is_whole(text: bytes, spelling: bytes) -> bool:
    after, is_quoted = text[len(spelling) :][:1], spelling.startswith(b'"')
    return text.startswith(spelling) and (is_quoted or (bool(after) and after in ENDINGS))


def _may_be(text: bytes, spelling: bytes) -> bool:
    return spelling.startswith(text) or _is_whole(text, spelling)

"""Fits a conversation to a template, with few changes, so that all its words reach the prompt.

Templates refuse some conversations, and silently drop parts of others. To find out, this renders
a probe: the same turns, with a label in place of each text.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import count
from typing import Any, TypeAlias

from gateway.errors import RequestError
from gateway.text import turns as changes
from gateway.text.turns import PART_FIELDS, THOUGHTS, Turn, Turns

Change: TypeAlias = Callable[[Turns], Turns]

# In the order in which they are applied.
CHANGES: list[Change] = [
    changes.modern_calls,
    changes.one_instruction,
    changes.later_instructions_from_the_user,
    changes.instructions_from_the_user,
    changes.calls_as_text,
    changes.text_before_calls,
    changes.one_call_a_turn,
    changes.short_ids,
    changes.names_in_ids,
    changes.named_results,
    changes.arguments_as_text,
    changes.joined_turns,
    changes.alternating,
    changes.empty_thinking,
    changes.content_as_parts,
]
# Most templates take the result of all the other changes. These suit only some, so each of these
# sets is tried in turn, and the mildest first.
UNUSUAL: list[set[Change]] = [
    set(),
    {changes.empty_thinking},
    {changes.names_in_ids},
    {changes.arguments_as_text},
    {changes.calls_as_text},
    {changes.content_as_parts},
    {changes.calls_as_text, changes.content_as_parts},
]
# Where one of two changes would do, it is not these.
HARSH = (changes.instructions_from_the_user, changes.alternating)
LABEL = re.compile(r"word\d+x")
TOOL_LABEL = "word00x"
KEY = {"key": {"type": "string", "description": "Any."}}
PARAMETERS = {"type": "object", "properties": KEY, "required": ["key"]}
FUNCTION = {"name": TOOL_LABEL, "description": "Any.", "parameters": PARAMETERS}
PROBE_TOOLS = [{"type": "function", "function": FUNCTION}]


def find_changes(probe: Turns, render: Callable[[Turns], str]) -> Sequence[Change] | None:
    """None if the template takes the probe in no form."""
    if len(probe) > 2 * len(short := _without_repeats(probe)):
        found = find_changes(short, render)
        if found is not None and _is_taken(probe, render, found):
            return found
    is_taken = partial(_is_taken, probe, render)
    if is_taken([]):
        return []
    for some in UNUSUAL:
        left_out = set[Change]().union(*UNUSUAL) - some
        if is_taken(needed := [each for each in CHANGES if each not in left_out]):
            for change in sorted(needed, key=lambda it: it not in HARSH):
                fewer = [each for each in needed if each is not change]
                if apply(fewer, probe) == apply(needed, probe) or is_taken(fewer):
                    needed = fewer
            return needed
    return None


def _is_taken(probe: Turns, render: Callable[[Turns], str], tried: Sequence[Change]) -> bool:
    try:
        prompt = render(apply(tried, probe))
    except RequestError:
        return False
    return set(LABEL.findall(repr(probe))) <= set(LABEL.findall(prompt))


def _without_repeats(probe: Turns) -> Turns:
    """A short conversation in which the same kinds of turn follow each other."""
    groups: list[Turns] = []  # Each is a turn, with the results of its calls.
    for turn in probe:
        if turn["role"] != "tool" or not groups:
            groups.append([])
        groups[-1].append(turn)
    kept: list[Turns] = []
    kinds: list[object] = []
    pairs, settled = set[object](), 0
    for group in groups:
        kind = group[0]["role"], bool(group[0]["content"]), min(len(group), 3), *group[0]
        if (pair := (*kinds[-1:], kind)) not in pairs:
            pairs.add(pair)
            settled = len(kept)
        elif kind in kinds[settled:]:  # All since then has shown nothing new.
            end = kinds.index(kind, settled)
            del kept[end:], kinds[end:]
        kept.append(group)
        kinds.append(kind)
    return [turn for group in kept for turn in group]


def apply(needed: Sequence[Change], turns: Turns) -> Turns:
    return reduce(lambda turns, change: change(turns), needed, turns)


def probe_for(turns: Turns) -> Turns | None:
    """None if it has calls that are not in OpenAI's form, which only the template can judge."""
    labels = (f"word{number}x" for number in count())

    def function(given: Any) -> Turn:
        label = next(labels)
        arguments = (
            f'{{"key": "{label}"}}' if isinstance(given["arguments"], str) else {"key": label}
        )
        return {"name": given["name"][:0] + next(labels), "arguments": arguments}

    def call(given: Any) -> Turn:
        return {**_some(given, "id", "type"), "function": function(given["function"])}

    def stand_in(turn: Turn) -> Turn:
        own = _some(turn, "role", "name", "tool_call_id", PART_FIELDS)
        own["content"] = next(labels) if turn["content"].strip() else turn["content"][:1]
        # Templates leave out old thinking on purpose, so that has no label.
        own |= {key: "Hm" if turn[key] else "" for key in THOUGHTS if key in turn}
        if "tool_calls" in turn:
            own["tool_calls"] = list(map(call, turn["tool_calls"]))
        if "function_call" in turn:
            own["function_call"] = function(turn["function_call"])
        return own

    try:
        return list(map(stand_in, turns))
    except (TypeError, KeyError, AttributeError):
        return None


def _some(given: Turn, *keys: str) -> Turn:
    return {key: given[key] for key in keys if key in given}

"""The changes that can fit a conversation to a template. None drops a word of it."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, TypeAlias

Turn: TypeAlias = dict[str, Any]
Turns: TypeAlias = list[Turn]

INSTRUCTING = ("system", "developer")
# Clients and templates each have their own name for past thinking.
THOUGHTS = ("reasoning_content", "thinking", "reasoning")
PART_FIELDS = "text_part_fields"
"""In a message: the further keys of its text parts, such as TranslateGemma's languages."""
FILLER = "..."
ID_LENGTH = 9  # As Mistral's templates insist.


def modern_calls(turns: Turns) -> Turns:
    """OpenAI's first form, with one `function_call` and the role `function`."""
    result, id = [], ""
    for at, turn in enumerate(map(dict, turns)):
        if function := turn.pop("function_call", None):
            call = {"id": (id := f"{at:0{ID_LENGTH}}"), "type": "function", "function": function}
            turn["tool_calls"] = [call, *turn.get("tool_calls", ())]
        is_result = turn["role"] == "function"
        result.append(turn | {"role": "tool", "tool_call_id": id} if is_result else turn)
    return result


def one_instruction(turns: Turns) -> Turns:
    count = _count_instructions(turns)
    return [_joined(turns[:count]) | {"role": "system"}, *turns[count:]] if count else turns


def later_instructions_from_the_user(turns: Turns) -> Turns:
    """They stay where they are, so that the prefix cache keeps all that came before."""
    count = _count_instructions(turns)
    return [*turns[:count], *instructions_from_the_user(turns[count:])]


def instructions_from_the_user(turns: Turns) -> Turns:
    return [turn | {"role": "user"} if turn["role"] in INSTRUCTING else turn for turn in turns]


def text_before_calls(turns: Turns) -> Turns:
    """In a turn of its own."""
    result = []
    for turn in turns:
        if turn.get("tool_calls") and turn["content"].strip():
            result += [{"role": "assistant", "content": turn["content"]}, turn | {"content": ""}]
        else:
            result.append(turn)
    return result


def one_call_a_turn(turns: Turns) -> Turns:
    """Each of several calls gets a turn of its own, just before its result."""
    result: Turns = []
    waiting: dict[int, Turn] = {}
    first: Turn = {}
    for turn in turns:
        if turn["role"] != "tool":
            result += _alone(first, waiting, list(waiting)) if waiting else ()
            first = turn
        elif waiting:
            # Some clients give every call the same id, or none. Their results are in order.
            own = (at for at, call in waiting.items() if call.get("id") == turn.get("tool_call_id"))
            result += _alone(first, waiting, [next(own, next(iter(waiting)))])
            first = {}
        if len(calls := turn.get("tool_calls", ())) > 1:
            waiting = dict(enumerate(calls))
        else:
            result.append(turn)
    return [*result, *_alone(first, waiting, list(waiting))] if waiting else result


def short_ids(turns: Turns) -> Turns:
    def shorten(id: str, _name: str, _number: int) -> str:
        is_short = len(id) == ID_LENGTH and id.isalnum()
        return id if is_short else hashlib.sha256(id.encode()).hexdigest()[:ID_LENGTH]

    return _renamed(turns, shorten)


def names_in_ids(turns: Turns) -> Turns:
    """Kimi's own templates show a call's id, and count on it to have the name."""
    return _renamed(turns, lambda _, name, number: f"functions.{name}:{number}")


def named_results(turns: Turns) -> Turns:
    names, result = dict[str, str](), []
    for turn in turns:
        names |= {str(it.get("id")): it["function"]["name"] for it in turn.get("tool_calls", ())}
        name = names.get(str(turn.get("tool_call_id")), "tool")
        result.append({"name": name, **turn} if turn["role"] == "tool" else turn)
    return result


def arguments_as_text(turns: Turns) -> Turns:
    def as_text(call: Turn) -> Turn:
        return call | {"function": call["function"] | {"arguments": _arguments(call)}}

    return [
        turn | {"tool_calls": list(map(as_text, calls))}
        if (calls := turn.get("tool_calls"))
        else turn
        for turn in turns
    ]


def joined_turns(turns: Turns) -> Turns:
    """Each run of one speaker's turns becomes one."""
    result: Turns = []
    for role, group in groupby(turns, lambda turn: _is_plain(turn) and turn["role"]):
        run = list(group)
        result += [_joined(run)] if role else run
    return result


def alternating(turns: Turns) -> Turns:
    """The user begins, and the two take turns. Calls and results do not count as turns."""
    result, due = [], "user"
    for turn in turns:
        is_call = turn["role"] == "tool" or turn.get("tool_calls")
        if (_is_plain(turn) and turn["role"] != due) or (is_call and due == "user"):
            result.append({"role": due, "content": FILLER})
            due = _other(due)
        if _is_plain(turn):
            turn, due = turn | {"content": turn["content"] or FILLER}, _other(due)
        result.append(turn)
    has_user = any(turn["role"] == "user" for turn in result)
    return result if has_user else [*result, {"role": "user", "content": FILLER}]


def empty_thinking(turns: Turns) -> Turns:
    empty = dict.fromkeys(THOUGHTS, "")
    return [empty | turn if turn["role"] == "assistant" else turn for turn in turns]


def content_as_parts(turns: Turns) -> Turns:
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]


def with_image_parts(turn: Turn, marks: re.Pattern[str]) -> Turn:
    content, parts = turn["content"], list[Turn]()
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        pieces = marks.split(part.get("text", ""))
        split = (
            {"type": "image"} if at % 2 else {**part, "text": it} for at, it in enumerate(pieces)
        )
        parts += [it for it in split if it.get("text") != ""] if pieces[1:] else [part]
    return turn | {"content": parts} if {"type": "image"} in parts else turn


def calls_as_text(turns: Turns) -> Turns:
    """For a template that cannot take these calls, or these results, in any other way."""
    result = []
    for turn in map(dict, turns):
        calls = turn.pop("tool_calls", ())
        written = (f"{call['function']['name']}({_arguments(call)})" for call in calls)
        turn["content"] = "\n".join(filter(None, [turn["content"], *written]))
        result.append(
            {"role": "user", "content": turn["content"]} if turn["role"] == "tool" else turn
        )
    return result


def _count_instructions(turns: Turns) -> int:
    return next(
        (at for at, turn in enumerate(turns) if turn["role"] not in INSTRUCTING), len(turns)
    )


def _is_plain(turn: Turn) -> bool:
    return turn["role"] in ("user", "assistant") and not turn.get("tool_calls")


def _other(role: str) -> str:
    return "assistant" if role == "user" else "user"


def _joined(turns: Turns) -> Turn:
    if len(turns) == 1:
        return turns[0]
    texts = {key: [str(it[key]) for it in turns if it.get(key)] for key in ("content", *THOUGHTS)}
    return turns[-1] | {key: "\n\n".join(each) for key, each in texts.items() if each}


def _alone(first: Turn, waiting: dict[int, Turn], places: list[int]) -> Iterator[Turn]:
    """Takes these calls out. The first to be written gets the words of their turn."""
    for place in places:
        yield {"role": "assistant", "content": "", **first, "tool_calls": [waiting.pop(place)]}
        first = {}


def _renamed(turns: Turns, rename: Callable[[str, str, int], str]) -> Turns:
    ids, result, number = dict[str, str](), [], 0
    for turn in map(dict, turns):
        if calls := list(map(dict, turn.get("tool_calls", ()))):
            for call in calls:
                old, number = str(call.get("id", "")), number + 1
                ids[old] = call["id"] = rename(old, call["function"]["name"], number - 1)
            turn["tool_calls"] = calls
        if turn["role"] == "tool":
            old = str(turn.get("tool_call_id", ""))
            turn["tool_call_id"] = ids.get(old) or rename(old, "tool", number)
        result.append(turn)
    return result


def _arguments(call: Turn) -> str:
    arguments = call["function"].get("arguments", {})
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)

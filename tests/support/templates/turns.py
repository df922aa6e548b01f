"""Whether a whole turn, as its own template renders it, comes back in its parts."""

from contextlib import suppress

import jinja2

from tests.support.calls import QUESTION, recite, rendered, tools_for

THOUGHT, TEXT = "Let me see.", "Here it is."
CALLS = [("read_file", {"path": "a"}), ("read", {})]


def own_turn(client, tokenizer, request, source, calls):
    """What follows the prompt. None if a past turn begins otherwise than a new one."""
    chat = {"messages": [{"role": "user", "content": QUESTION}], **request}
    prompt = tokenizer.decode(client.http.post("/tokenize", json=chat).json()["tokens"])
    ending = prompt.rpartition(QUESTION)[2]
    with suppress(jinja2.TemplateError, TypeError, ValueError, RecursionError):
        turn = rendered(source, calls, request.get("tools"), THOUGHT, TEXT)
        for start in (ending, ending.rstrip()):
            # Some open the thinking for a new turn, and leave it out of a past one.
            if turn.startswith(start) and ("<think>" not in start or "</think>" in turn):
                return turn.removeprefix(start)
    return None


def check_turns(client, runner, source, format, end_of_calls):
    """One with thinking and an answer, and one with two calls as well."""
    cases = {"an answer": []}
    if format:
        cases["a turn with calls"] = CALLS if format.separator is not None else CALLS[:1]
    for name, calls in cases.items():
        request = {"model": "m", "tools": tools_for(["path"])} if calls else {"model": "m"}
        text = own_turn(client, runner.tokenizer, request, source, calls)
        if not text or not (calls or TEXT in text):
            yield name, "the template writes no such turn"
            continue
        if THOUGHT not in text and TEXT not in text:
            continue
        if calls:
            own = end_of_calls(text, format, calls[0][0])
            text = text[: text.index(own) + len(own)]
        else:
            text = text[: text.index(TEXT) + len(TEXT)]
        thought, content, found, _ = recite(client, runner, text, **request)
        expected = THOUGHT * (THOUGHT in text), TEXT * (TEXT in text), calls
        if (thought.strip(), content.strip(), found) == expected:
            yield name, "equal"
        else:
            yield f"{name}: {text!r} {thought, content, found}", "WRONG"

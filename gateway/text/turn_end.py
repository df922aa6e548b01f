"""Finds the token that ends a turn, for a model whose files do not list it as an end token."""

from collections.abc import Callable
from contextlib import suppress

from gateway.errors import RequestError
from gateway.generation import Chat
from gateway.text.tokenizer import Tokenizer

QUESTION, THOUGHT, ANSWER, NAME = "probe question", "probe thought", "probe answer", "probe_tool"
USER = {"role": "user", "content": QUESTION}
REPLY = {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT}
CALL = {"id": "probe0001", "type": "function", "function": {"name": NAME, "arguments": {"a": 1}}}


def find_turn_end(render: Callable[[Chat], str], tokenizer: Tokenizer) -> int | None:
    """It must follow every answer, and never come within a reply."""

    def markers(text: str) -> list[int]:
        return [part for part in tokenizer.split(text) if isinstance(part, int)]

    with suppress(RequestError):
        between = render(Chat((USER, REPLY, USER))).partition(ANSWER)[2].partition(QUESTION)[0]
        before, _, after = render(Chat((USER, REPLY), False)).partition(ANSWER)
        first = next(iter(tokenizer.split(between.strip())), None)
        if not isinstance(first, int) or tokenizer.end_tokens.intersection(markers(between)):
            return None
        calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
        to_the_call = render(Chat((USER, calling), False)).partition(QUESTION)[2].partition(NAME)[0]
        to_the_answer = before.partition(QUESTION)[2]
        # The user's turn may end with it too.
        is_within = any(markers(text)[1:].count(first) for text in (to_the_answer, to_the_call))
        ends = markers(between).count(first) == 1 and markers(after)[:1] == [first]
        return first if ends and not is_within else None
    return None

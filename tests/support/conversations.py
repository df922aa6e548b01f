"""Conversations that OpenAI accepts, made at random, with a word of its own in each text."""

import json
import re
from itertools import count

from tests.support.agents import tool
from tests.support.schemas import record

WORD = re.compile(r"w\d+q")
TOOLS = [
    tool(name, record(text={"type": "string", "description": "Any."}), description=f"w{at}q")
    for at, name in enumerate(("look", "find"), 1000)
]
# Templates look for these in a message, and some cut it there.
TAGS = ["<think>", "</think>", "[/THINK]", "</seed:think>", "<channel|>", "<tool_response>"]


def random_chat(chance):
    """The request's `messages`, and perhaps its `tools`."""
    numbers = count()

    def word():
        quoted = f" `{chance.choice(TAGS)}` w{next(numbers)}q" if chance.random() < 0.3 else ""
        return f"w{next(numbers)}q{quoted}"

    def content():
        return word() if chance.random() < 0.8 else [{"type": "text", "text": word()}]

    def calling():
        calls = [
            {
                "id": f"call_{next(numbers):024}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps({"text": word()})},
            }
            for name in chance.choices(["look", "find"], k=chance.randint(1, 3))
        ]
        said = chance.choice([None, "", word()])
        results = [{"role": "tool", "tool_call_id": it["id"], "content": content()} for it in calls]
        return [{"role": "assistant", "content": said, "tool_calls": calls}, *results]

    messages = []
    kinds = ["system", "developer", "user", "assistant", "calls"]
    for kind in chance.choices(kinds, [2, 1, 4, 3, 2], k=chance.randint(1, 6)):
        turns = calling() if kind == "calls" else [{"role": kind, "content": content()}]
        if turns[0]["role"] == "assistant" and chance.random() < 0.3:
            turns[0]["reasoning_content"] = "Let me see."
        messages += turns
    return {"messages": messages, **({"tools": TOOLS} if chance.random() < 0.5 else {})}


def lost_words(chat, prompt):
    return sorted(set(WORD.findall(json.dumps(chat))) - set(WORD.findall(prompt)))

"""Conversations as agents hold them, and the least that a server could prefill for each.

Past replies differ from what the model wrote, as they do when a template drops the thinking.
"""

import random
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

RESTART = None
CALL = {"id": "call", "type": "function", "function": {"name": "look", "arguments": "{}"}}
WORDS = "lamp door open river stone quick seven paper green music table cloud north write small"


@dataclass(frozen=True)
class Conversation:
    prompts: list
    """Each is a chat's messages, or `RESTART`."""
    cache_tokens: int | None = None

    def least(self, tokenizer):
        """Each prompt, less its longest prefix in common with an earlier one."""
        seen, total = [], 0
        for messages in filter(None, self.prompts):
            ids = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False
            )
            total += len(ids) - max(
                (sum(takewhile(bool, map(eq, ids, it))) for it in seen), default=0
            )
            seen.append(ids)
        return total


class Writer:
    def __init__(self, tokenizer, scale):
        self._chance, self.scale = random.Random(0), scale
        self._words = WORDS.split()
        self._tokens_in_a_word = len(tokenizer.encode(WORDS)) / len(self._words)

    def text(self, tokens):
        count = max(round(tokens * self.scale / self._tokens_in_a_word), 1)
        return " ".join(self._chance.choices(self._words, k=count))

    def message(self, role, tokens, **more):
        return {"role": role, "content": self.text(tokens), **more}

    def turns(self, opening, count, tokens):
        messages = [*opening, self.message("user", tokens)]
        prompts = [messages]
        for _ in range(count - 1):
            messages = [*messages, self.message("assistant", 60), self.message("user", tokens)]
            prompts.append(messages)
        return prompts


def growing(write):
    return Conversation(write.turns([write.message("system", 2000)], 10, 1950))


def six_agents(write):
    agents = [write.turns([write.message("system", 4500)], 4, 350) for _ in range(6)]
    return Conversation([prompt for turn in zip(*agents, strict=True) for prompt in turn])


def six_agents_in_a_small_cache(write):
    return Conversation(six_agents(write).prompts, int(8192 * write.scale))


def one_system_prompt(write):
    system = write.message("system", 3000)
    chats = [write.turns([system], 2, 100) for _ in range(6)]
    return Conversation([prompt for turn in zip(*chats, strict=True) for prompt in turn])


def two_edits(write):
    prompts = write.turns([write.message("system", 1500)], 6, 500)
    edits = [[*prompts[turn][:-1], write.message("user", 200)] for turn in (4, 2)]
    return Conversation([*prompts, *edits])


def restart(write):
    first, second = write.turns([write.message("system", 3800)], 2, 200)
    return Conversation([first, RESTART, second])


def thinking_is_dropped(write):
    prompts = [[write.message("system", 2400), write.message("user", 200)]]
    for _ in range(10):
        call = write.message("assistant", 20, reasoning_content=write.text(150), tool_calls=[CALL])
        prompts.append([*prompts[-1], call, write.message("tool", 90, tool_call_id="call")])
    answer = write.message("assistant", 40, reasoning_content=write.text(150))
    return Conversation([*prompts, [*prompts[-1], answer, write.message("user", 50)]])


CONVERSATIONS = {
    "One that grows to 22,000 tokens": growing,
    "Six agents of 6,000 tokens, taking turns": six_agents,
    "The same, with a KV cache of 8,192": six_agents_in_a_small_cache,
    "Six chats with one system prompt": one_system_prompt,
    "Two edits of earlier turns": two_edits,
    "A restart between two turns": restart,
    "Ten tool calls, then a question that drops their thinking": thinking_is_dropped,
}


def prefilled(conversation, start):
    """`start(cache_tokens)` gives a context manager for a server, and that an HTTP client."""
    runs = [[]]
    for messages in conversation.prompts:
        runs[-1].append(messages) if messages else runs.append([])
    total = 0
    for run in runs:
        with start(conversation.cache_tokens) as http:
            for messages in run:
                body = {"messages": messages, "max_tokens": 12, "ignore_eos": True, "seed": 1}
                usage = http.post("/v1/chat/completions", json=body).raise_for_status().json()
                usage = usage["usage"]
                total += usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    return total

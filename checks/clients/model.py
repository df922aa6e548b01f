"""A scripted model with SmolLM2's tokenizer, which says its replies in turn in Qwen3.5's format."""

import json
import re
from collections import deque

import numpy as np

from gateway.testing import ScriptedRunner
from gateway_common.vocabulary import load_tokenizer
from tests.support.reference import SMOL

CONTEXT = 65_536
ASKS_FOR_A_SUMMARY = re.compile(r"(create|provide|output) an? [\w ]*summary", re.IGNORECASE)
SUMMARY = "<summary>The user asked for some commands, and they have run.</summary>"


def calls(*made):
    """Each is a tool's name and its arguments."""
    blocks = []
    for name, arguments in made:
        values = (it if isinstance(it, str) else json.dumps(it) for it in arguments.values())
        pairs = zip(arguments, values, strict=True)
        inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
        blocks.append(f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>")
    return "\n".join(blocks)


class Actor(ScriptedRunner):
    """A request for a title or a summary takes none of its `replies`."""

    def __init__(self):
        tokenizer, _ = load_tokenizer(SMOL, trust_remote_code=False)
        sizes = {"context_length": CONTEXT, "tokens": 4 * CONTEXT, "batch_tokens": CONTEXT}
        super().__init__(self._logits, tokenizer=tokenizer, **sizes)
        self.replies, self.prompts, self.summaries = deque(), [], 0
        self._opening, self._chosen = tokenizer.markers["<|im_start|>"], {}

    def _logits(self, tokens):
        tokenizer = self.tokenizer
        start = len(tokens) - tokens[::-1].index(self._opening)
        said = tokenizer.decode(tokens[start:])
        if (key := hash(tuple(tokens[:start]))) not in self._chosen:
            self._chosen[key] = said + self._reply_to(tokenizer.decode(tokens[:start]), said)
        lines = self._chosen[key]  # A draft or a grammar may have led it away from them.
        rest = lines[len(said) :][:40] if lines.startswith(said) else ""
        logits = np.zeros(len(tokenizer.pieces), np.float32)
        if rest:  # Where a grammar forbids the whole token, its first letter will do.
            logits[tokenizer.encode(rest[0], control=False)[0]] = 60
        logits[tokenizer.encode(rest or "<|im_end|>", control=True)[0]] = 100
        return logits

    def _reply_to(self, prompt, opening):
        last = prompt.rpartition("<|im_start|>user")[2]
        if ASKS_FOR_A_SUMMARY.search(last):
            self.summaries += 1
            thought, reply = "Briefly.", SUMMARY
        elif "<tools>" in prompt and self.replies:
            self.prompts.append(prompt)
            thought, reply = f"Thought {len(self.prompts)}.", self.replies.popleft()
        else:
            thought, reply = "Briefly.", "Hello there."
        return reply if "</think>" in opening else f"{thought}\n</think>\n\n{reply}"

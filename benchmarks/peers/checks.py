"""Whether a text is right, by transformers. Near-ties may part two right texts."""

import numpy as np

# What the weights' precision may move a logprob by.
TOLERANCES = {"f32": 0.25, "f16": 0.25, "q8_0": 0.25, "q4": 1.0}
# A text does not always encode to the tokens that wrote it.
LEAST_SHARE = 0.85


class Referee:
    def __init__(self, reference, quantization):
        self._reference = reference
        self.tolerance = TOLERANCES[quantization]

    def is_greedy(self, prompts, texts):
        gaps = [rows.max(-1) - own for rows, own in map(self._read, prompts, texts)]
        return np.mean(np.concatenate(gaps) < self.tolerance) >= LEAST_SHARE

    def is_in_nucleus(self, prompts, texts, top_p):
        likelier = [
            (np.exp(rows) * (rows > own[:, None] + self.tolerance)).sum(-1)
            for rows, own in map(self._read, prompts, texts)
        ]
        return np.mean(np.concatenate(likelier) < top_p) > (1 + top_p) / 2

    def is_as_likely(self, prompt, text, rival):
        own, other = (self._read(prompt, each)[1].mean() for each in (text, rival))
        return own > other - self.tolerance / 4

    def _read(self, prompt, text):
        """The row before each token of the text, with the end forbidden, and the token's entry."""
        tokenizer = self._reference.tokenizer
        ids = tokenizer.encode(text, add_special_tokens=False)
        rows = self._reference.logprobs(prompt + ids)[len(prompt) - 1 : -1]
        rows[:, tokenizer.eos_token_id] = -np.inf
        rows -= np.log(np.exp(rows).sum(-1, keepdims=True))
        return rows, rows[range(len(ids)), ids]

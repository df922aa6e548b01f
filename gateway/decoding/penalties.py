"""The sampling fields that change logits. They touch few tokens, so rows stay on their device."""

from collections.abc import Set

import numpy as np

from gateway.decoding.logits import Logits
from gateway.decoding.sampler import Ids
from gateway.generation import Sampling


class Penalties:
    def __init__(self, sampling: Sampling, end_tokens: Set[int]) -> None:
        self._sampling = sampling
        self._biased = np.array(list(sampling.logit_bias), np.int32)
        self._biases = np.array(list(sampling.logit_bias.values()), np.float32)
        self._end_tokens = np.array(list(end_tokens), np.int32)

    def apply(self, logits: Logits, ids: Ids, output: Ids) -> Logits:
        sampling = self._sampling
        if sampling.logit_bias:
            logits = logits.shifted(self._biased, self._biases)
        if sampling.repetition_penalty != 1:
            # transformers' rule: every token of the prompt and the output, once.
            logits = logits.damped(ids, sampling.repetition_penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            # OpenAI's rule: the tokens of the output alone.
            tokens, counts = np.unique(output, return_counts=True)
            amounts = sampling.presence_penalty + sampling.frequency_penalty * counts
            logits = logits.shifted(tokens, -amounts.astype(np.float32))
        if len(output) < sampling.min_tokens:
            never = np.full(len(self._end_tokens), -np.inf, np.float32)
            logits = logits.shifted(self._end_tokens, never)
        return logits

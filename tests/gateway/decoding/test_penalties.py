import random
from collections import Counter

import numpy as np
import pytest

from gateway import Logits, Sampling
from gateway.decoding.penalties import TokenCounts

END = 19


def by_definition(values, sampling, prompt, output):
    values = values.astype(float)
    for token, count in ((token, Counter(output)[token]) for token in range(len(values))):
        values[token] += sampling.logit_bias.get(token, 0)
        if token in prompt + output:
            values[token] *= sampling.repetition_penalty ** (-1 if values[token] > 0 else 1)
        values[token] -= sampling.presence_penalty * bool(count)
        values[token] -= sampling.frequency_penalty * count
    if len(output) < sampling.min_tokens:
        values[END] = -np.inf
    return values


@pytest.mark.parametrize("seed", range(20))
def test_running_counts_give_the_penalties_of_the_whole_text_in_every_fork(seed):
    chance = random.Random(seed)
    sampling = Sampling(
        logit_bias=chance.choice([{}, {3: 5, 4: -2}]),
        repetition_penalty=chance.choice([1, 1.5]),
        presence_penalty=chance.choice([0, -0.5]),
        frequency_penalty=chance.choice([0, 0.3]),
        min_tokens=chance.choice([0, 3]),
    )
    row = Logits(np.random.default_rng(seed).normal(0, 3, END + 1).astype(np.float32))
    prompt = chance.choices(range(END), k=5)
    branches = [(TokenCounts(sampling, np.array(prompt, np.int32), {END}), [])]
    for _ in range(30):
        parent, output = chance.choice(branches[-3:])
        (counts := parent.fork()).add(token := chance.randrange(END))
        branches.append((counts, [*output, token]))
    for counts, output in branches:
        penalties = counts.penalties(len(output))
        found = penalties.apply(row) if penalties else row
        expected = by_definition(row.values, sampling, prompt, output)
        assert found.values == pytest.approx(expected, abs=1e-5)

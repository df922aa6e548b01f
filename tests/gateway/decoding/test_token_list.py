import random

import numpy as np
import pytest

from gateway.decoding.token_list import TokenList


@pytest.mark.parametrize("seed", range(10))
def test_lists_that_share_a_buffer_behave_as_independent_ones(seed):
    chance = random.Random(seed)
    lists = [(TokenList(np.array([1], np.int32)), [1])]
    for _ in range(400):
        tokens, plain = chance.choice(lists[-chance.choice([1, 1, 4, 99]) :])
        more = chance.choices([0, 1], k=chance.choice([1, 1, 3, 40]))
        lists.append(
            (tokens.appended(*more) if len(more) == 1 else tokens.extended(more), plain + more)
        )
        other, theirs = chance.choice(lists)
        shared = next(n for n in range(len(plain), 0, -1) if plain[:n] == theirs[:n])
        assert tokens.common_prefix(other) == shared
    assert all(tokens.array.tolist() == plain for tokens, plain in lists)


def test_growing_copies_the_tokens_only_now_and_then():
    tokens, copies = TokenList(np.zeros(1000, np.int32)), 0
    for _ in range(10_000):
        before, tokens = tokens, tokens.appended(1)
        copies += not np.shares_memory(before.array, tokens.array)
    assert copies < 15

"""Sampling a batch on a device, tried on CPU tensors against the host's sampler."""

import random

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from gateway import Draw, Logits, Penalties, Sampling
from gateway.decoding.draws import sample_on_host
from gateway_common.device_sampling import sample_rows

READS = {"tolist", "item", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__"}


def random_draw(chance, size):
    numbers = np.random.default_rng(chance.randrange(10**9))

    def edit():
        tokens = np.array(chance.sample(range(size), 9), np.int32)
        return tokens, numbers.normal(0, 4, 9).astype(np.float32)

    sampling = Sampling(
        temperature=chance.choice([0, 0.5, 1, 2]),
        top_k=chance.choice([0, 0, 5, 5000]),
        top_p=chance.choice([0, 0.7, 1, 1]),
        min_p=chance.choice([0, 0.05]),
    )
    edits = (chance.choice([None, each]) for each in (edit(), (edit()[0], 1.7), edit()))
    bitmask = np.packbits(numbers.random(size) < chance.choice([0, 0.3, 0.9]), bitorder="little")
    return Draw(
        Logits(numbers.normal(0, 3, size).astype(np.float32)),
        sampling,
        (chance.randrange(2**64), 0, 1),
        chance.choice([None, Penalties(*edits)]),
        chance.choice([None, bitmask]),
        chance.choice([None, 0, 3, 50]),
    )


def batch_of(draws):
    return torch.tensor(np.stack([draw.logits.values for draw in draws]))


@pytest.mark.parametrize("seed", range(30))
def test_any_batch_is_sampled_as_on_the_host(seed):
    chance = random.Random(seed)
    size = chance.choice([40, 256, 1001])
    draws = [random_draw(chance, size) for _ in range(chance.choice([1, 4, 24]))]
    found = sample_rows(logits := batch_of(draws), draws)
    assert torch.equal(logits, batch_of(draws))
    for mine, theirs in zip(found, sample_on_host(draws), strict=True):
        assert (mine and mine.token) == (theirs and theirs.token)
        if mine:
            assert mine.logprob == pytest.approx(theirs.logprob, abs=1e-5)
            assert np.allclose(mine.top, theirs.top, atol=1e-5)


def test_a_batch_of_any_size_reads_from_the_device_once():
    reads = []

    class Counting(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            reads.extend(READS.intersection([function.__name__]))
            return function(*arguments, **keywords or {})

    chance = random.Random(0)
    draws = [random_draw(chance, 1000) for _ in range(64)]
    with Counting():
        sample_rows(batch_of(draws), draws)
    assert reads == ["tolist"]


def test_nothing_before_that_read_needs_a_value_or_mixes_devices(monkeypatch):
    """A meta tensor has no values, so any operation that would wait for a GPU raises."""
    chance = random.Random(0)
    draws = [random_draw(chance, 1000) for _ in range(64)]
    monkeypatch.setattr(torch.Tensor, "tolist", lambda it: np.zeros(it.shape).tolist())
    assert len(sample_rows(batch_of(draws).to("meta"), draws)) == 64

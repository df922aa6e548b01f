"""The rows that stay on a GPU, tried on CPU tensors against the core's own rows."""

import random

import numpy as np
import pytest
import torch

from gateway import GatewayError, Logits, Sampling
from gateway_common.device_logits import DeviceLogits, Rows
from gateway_torch import runner
from tests.support.server import float32, running


@pytest.mark.parametrize("seed", range(20))
def test_a_row_on_the_device_gives_what_a_row_on_the_host_gives(seed):
    chance = random.Random(seed)
    values = np.random.default_rng(seed).normal(0, 3, (2, chance.choice([40, 256, 1000])))
    values[1, ::3] = -np.inf
    device, host = Rows(torch.tensor(values)).split()[1], Logits(values[1].astype(np.float32))
    tokens = np.array(chance.sample(range(40), 9), np.int32)
    amounts = np.linspace(-5, 5, 9, dtype=np.float32)
    if seed % 2:
        device, host = (
            row.shifted(tokens, amounts).damped(tokens[3:], 2) for row in (device, host)
        )
    sampling = Sampling(
        temperature=chance.choice([0, 0.5, 1, 2]),
        top_k=chance.choice([0, 5, 5000]),
        top_p=chance.choice([0, 0.7, 1, 1]),
        min_p=chance.choice([0, 0.05]),
    )
    keys = [(seed, position) for position in range(30)]
    assert [device.draw(sampling, key) for key in keys] == [
        host.draw(sampling, key) for key in keys
    ]
    assert np.allclose(device.top(5), host.top(5), atol=1e-5)
    assert np.allclose(*([row.logprob(token) for token in range(9)] for row in (device, host)))
    assert np.allclose(*(row.normalized().largest(30) for row in (device, host)), atol=1e-5)
    assert np.allclose(device.values, host.values)


@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_a_row_with_no_token_fails_alone(value):
    bad, good = Rows(torch.tensor([[value] * 2, [0, 1]])).split()
    assert good.draw(Sampling(temperature=0), (0,)) == 1
    with pytest.raises(GatewayError, match="masked"):
        bad.draw(Sampling(), (0,))


def test_no_field_of_a_request_brings_a_row_to_the_host(toy, monkeypatch):
    request = {"prompt": "Go on", "n": 2, "best_of": 3, "seed": 1, "top_p": 0.9, "top_k": 50}
    request |= {"logit_bias": {65: 3}, "repetition_penalty": 1.3, "presence_penalty": 1}
    request |= {"min_tokens": 4, "echo": True, "logprobs": 3}
    with running({"models": {"m": float32(toy(), "torch")}}) as client:
        expected = [client.texts(**request, use_beam_search=beams) for beams in (False, True)]
        formatted = {"prompt": "Go on", "seed": 1, "logprobs": 1, "guided_regex": "[a-z]{4}-[0-9]"}
        choice = client.text(**formatted)
        monkeypatch.setattr(runner, "split_rows", lambda logits: Rows(logits).split())
        monkeypatch.setattr(DeviceLogits, "values", property(lambda _: 1 / 0))
        assert [client.texts(**request, use_beam_search=on) for on in (False, True)] == expected
        assert client.text(**formatted) == choice

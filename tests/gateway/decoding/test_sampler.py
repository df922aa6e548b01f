import numpy as np
import pytest

from gateway import GatewayError, Logits, Sampling
from gateway.decoding.sampler import STRIDE, filtered_weights
from tests.support.lazy import torch, transformers


def row(seed, size=5000, spread=3):
    return (spread * np.random.default_rng(seed).standard_normal(size)).astype(np.float32)


def expected_probabilities(values, sampling):
    scores = transformers.TemperatureLogitsWarper(sampling.temperature)(
        None, torch.tensor(values[None]).double()
    )
    if sampling.top_k > 0:
        scores = transformers.TopKLogitsWarper(sampling.top_k)(None, scores)
    scores = transformers.TopPLogitsWarper(sampling.top_p)(None, scores)
    return transformers.MinPLogitsWarper(sampling.min_p)(None, scores).softmax(-1)[0].numpy()


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow
def test_filters_equal_transformers(seed):
    pick = np.random.default_rng(seed).choice
    sampling = Sampling(
        temperature=float(pick([0.2, 0.7, 1, 2])),
        top_k=int(pick([-1, 0, 2, 40, 300, 9999])),
        top_p=float(pick([0, 0.3, 0.9, 0.99, 1])),
        min_p=float(pick([0, 0, 0.05, 1])),
    )
    values = row(seed)
    weights = filtered_weights(values, values.max(), sampling)
    assert weights / weights.sum() == pytest.approx(
        expected_probabilities(values, sampling), abs=1e-5
    )


@pytest.mark.slow
def test_draws_follow_the_distribution():
    logits, sampling = Logits(row(0, size=700)), Sampling(temperature=1.3, top_p=0.8)
    expected = 8000 * expected_probabilities(logits.values, sampling)
    counts = np.bincount([logits.draw(sampling, (7, 0, at)) for at in range(8000)], minlength=700)
    allowed = expected > 0
    assert not counts[~allowed].any()
    chi_square = ((counts - expected)[allowed] ** 2 / expected[allowed]).sum()
    assert chi_square < allowed.sum() + 4 * np.sqrt(2 * allowed.sum())


@pytest.mark.parametrize("seed", range(40))
def test_the_nucleus_equals_that_of_a_full_sort_even_where_a_sample_of_the_row_misleads(seed):
    pick = np.random.default_rng(seed).choice
    values, top_p = row(seed, 20_000, pick([0.1, 1, 4])), float(pick([0.1, 0.5, 0.9, 0.99]))
    values[::STRIDE] += pick([-9, 0, 9])
    ranked = np.sort(np.exp(values.astype(float)))[::-1]
    expected = np.searchsorted(ranked.cumsum() / ranked.sum(), top_p) + 1
    found = np.count_nonzero(filtered_weights(values, values.max(), Sampling(top_p=top_p)))
    assert abs(found - expected) <= 1  # float32 may round the total, or tie two weights.


def test_rounding_errors_rarely_change_a_draw():
    values = row(0, size=49152, spread=2)
    exact, noisy = Logits(values), Logits(values + row(1, size=49152, spread=0.002))
    draws = [[each.draw(Sampling(), (at,)) for at in range(300)] for each in (exact, noisy)]
    assert len(set(draws[0])) > 200
    assert np.not_equal(*draws).sum() <= 3


@pytest.mark.parametrize("fields", [{}, {"top_p": 0.9}, {"top_k": 40}, {"min_p": 0.05}])
def test_the_vocabulary_is_never_sorted(fields, monkeypatch):
    sizes = [0]
    for name in ("sort", "argsort"):
        real = getattr(np, name)
        monkeypatch.setattr(
            np, name, lambda a, real=real, **k: sizes.append(len(a)) or real(a, **k)
        )
    logits = Logits(row(0, size=49152, spread=4))
    logits.draw(Sampling(**fields), (0,))
    logits.top(20)
    assert 0 < max(sizes) < 49152 / 8


@pytest.mark.parametrize("count", [0, 1, 5, 20, 300, 6000])
@pytest.mark.slow
def test_top_equals_a_full_sort(count):
    values = row(count)
    logprobs = torch.tensor(values).log_softmax(0).numpy()
    top = Logits(values).top(count)
    assert [token for token, _ in top] == np.argsort(-values, kind="stable")[:count].tolist()
    assert [value for _, value in top] == pytest.approx(np.sort(logprobs)[::-1][:count], abs=1e-4)


def test_a_masked_token_is_never_drawn_and_has_a_finite_logprob():
    values = np.full(1000, -np.inf, np.float32)
    values[[3, 999]] = 0
    logits = Logits(values)
    assert {logits.draw(Sampling(temperature=2), (at,)) for at in range(100)} == {3, 999}
    assert logits.logprob(0) == -9999


@pytest.mark.parametrize("value", [-np.inf, np.inf, np.nan])
def test_a_row_with_nothing_to_choose_is_an_error(value):
    with pytest.raises(GatewayError, match="No token"):
        Logits(np.full(10, value, np.float32)).draw(Sampling(temperature=0), (0,))

from collections import Counter

import numpy as np
import pytest

from gateway.testing import ScriptedRunner
from gateway.testing.scripted import PIECES
from gateway_watermark import scheme
from tests.support.server import error_in

SECRET = {"watermark": {"secret": "sixteen letters or more"}}
ASKED = {"prompt": "Go", "max_tokens": 200, "seed": 1}


def p_value(client, text):
    return client.http.post("/v1/watermark/detect", json={"text": text}).json()["p_value"]


def test_a_mark_is_found_with_its_secret_alone_and_choices_differ(serve):
    client, other = serve(plugins=SECRET), serve(plugins={"watermark": {"secret": "a" * 16}})
    marked = client.texts(**ASKED, watermark=True, n=4)
    assert len(set(marked)) == 4
    assert max(p_value(client, "An opening. " + it[20:]) for it in marked) < 1e-6
    assert min(p_value(other, it) for it in marked) > 1e-3
    assert p_value(client, client.text(**ASKED)) > 1e-3
    assert (p_value(client, ""), p_value(client, "abcde" * 900) > 1e-3) == (1, True)


def test_drafts_and_filters_change_no_marked_reply(serve):
    client, body = serve(plugins=SECRET), ASKED | {"watermark": True, "typical_p": 0.9, "top_k": 9}
    first, passes = client.text(**body), len(client.runner.batches)
    assert client.text(**body) == first
    assert len(client.runner.batches) < 1.5 * passes
    assert p_value(client, first) < 1e-6


def test_the_tokens_keep_their_distribution(serve, monkeypatch):
    monkeypatch.setattr(scheme, "LEAST_WEIGHT", 0.2)
    chances = np.arange(1, 27) ** 2 / (np.arange(1, 27) ** 2).sum()
    row = np.full(len(PIECES), -np.inf, np.float32)
    row[ord("a") : ord("z") + 1] = np.log(chances)
    client = serve(ScriptedRunner(lambda _: row), plugins=SECRET)
    counts = Counter(
        client.text(**ASKED | {"max_tokens": 3000}, watermark=True, prompt_lookup=False)
    )
    expected = 3000 * chances
    found = np.array([counts[chr(ord("a") + at)] for at in range(26)])
    assert ((found - expected) ** 2 / expected).sum() < 52.6  # Chi-squared's 99.9% for 25 degrees.


def test_p_values_of_unmarked_repetitive_texts_are_uniform():
    chance = np.random.default_rng(0)
    found = [
        scheme.p_value(chance.bytes(16), chance.integers(3, size=90).tolist())[0]
        for _ in range(1000)
    ]
    assert np.quantile(found, [0.05, 0.5, 0.95]) == pytest.approx([0.05, 0.5, 0.95], abs=0.04)


def test_it_says_where_it_cannot_work(serve):
    client, without = serve(plugins=SECRET), serve()
    assert client.error(**ASKED, watermark=True, temperature=0)["param"] == "watermark"
    marking = serve(plugins=SECRET, model={"defaults": {"watermark": True}})
    greedy = marking.post(ASKED | {"temperature": 0})
    assert greedy.headers["x-gateway-omitted"] == "watermark"
    assert greedy.json()["choices"][0]["text"] == client.text(**ASKED, temperature=0)
    assert client.error(**ASKED, watermark=True, use_beam_search=True)["param"] == "watermark"
    assert "plugins.watermark.secret" in without.error(**ASKED, watermark=True)["message"]
    assert error_in(without.http.post("/v1/watermark/detect", json={"text": "a"}), 400)

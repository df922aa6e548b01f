"""Reading embeddings in slices gives what one parser would, and lets other work run."""

import json
import random

import numpy as np
import pytest

from gateway import RequestError
from gateway.api import parsing
from gateway.settings.schema import Limits
from gateway.testing import ScriptedRunner


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return list(map(plain, value)) if isinstance(value, list | np.ndarray) else value


def test_any_body_whole_or_damaged_is_read_as_json_reads_it(monkeypatch):
    monkeypatch.setattr(parsing, "SLICE_BYTES", 7)
    chance, sliced = random.Random(0), 0
    for _ in range(3000):
        shape = [chance.randint(0, 4) for _ in range(chance.randint(1, 3))]
        rows = (np.arange(np.prod(shape)).reshape(shape) / 2).tolist()
        parts = [("prompt_embeds", rows), ('a"prompt_embeds', [1]), ("b", {"prompt_embeds": [2]})]
        body = dict(chance.sample(parts, chance.randint(1, 3)))
        raw = bytearray(json.dumps(body, indent=chance.choice([None, 1])).encode())
        for _ in range(chance.randint(0, 2)):
            raw[chance.randrange(len(raw))] = chance.choice(b'[],"} 5')
        try:
            expected = json.loads(raw)
        except ValueError:
            with pytest.raises(RequestError):
                parsing.parse_body(raw, Limits())
        else:
            found = parsing.parse_body(raw, Limits())
            sliced += "array" in repr(found)
            assert_same(plain(found), expected)
    assert sliced > 300


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = ([each[key] for key in expected] for each in (found, expected))
    if not isinstance(expected, list):
        assert found == pytest.approx(expected)
        return
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("flat", [False, True])
def test_two_thousand_rows_of_4096_are_read_in_small_slices(serve, monkeypatch, flat):
    sizes, parse = [], parsing.from_json
    monkeypatch.setattr(
        parsing, "from_json", lambda raw, **options: sizes.append(len(raw)) or parse(raw, **options)
    )
    client = serve(ScriptedRunner(embedding_width=4096, batch_tokens=2000))
    row = "97" + ",0" * 4095
    rows = ",".join([row if flat else f"[{row}]"] * 2000)
    body = f'{{"prompt_embeds": [{rows}], "prompt_token_ids": {[0] * 2000}, "top_k": 1}}'
    reply = client.http.post("/generate", content=body).json()
    assert max(sizes) < 40_000
    assert reply["text"] == client.text(prompt="a" * 2000, temperature=0)

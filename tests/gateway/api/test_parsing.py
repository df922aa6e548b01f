"""A large body takes another parser, which must give the same result."""

import json
import math
import random
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

from gateway import RequestError, read_embeddings
from gateway.api import measuring, parsing
from gateway.api.measuring import size_beside_embeddings
from gateway.api.parsing import parse_tensors
from gateway.settings.schema import Limits
from gateway.testing import ScriptedRunner
from tests.support.server import COMPLETIONS, JSON, error_in


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return list(map(plain, value)) if isinstance(value, list | np.ndarray) else value


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = ([each[key] for key in expected] for each in (found, expected))
    if not isinstance(expected, list):
        assert found == pytest.approx(expected)
        return
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("is_large", [False, True])
def test_any_body_whole_or_damaged_is_read_as_json_reads_it(monkeypatch, is_large):
    monkeypatch.setattr(parsing, "LARGE_BYTES", 0 if is_large else 10**6)
    monkeypatch.setattr(parsing, "SLICE_BYTES", 5)
    chance, as_arrays = random.Random(0), 0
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
                parse_tensors(raw, Limits())
        else:
            try:
                found = parse_tensors(raw, Limits())
            except RequestError:  # Only what the route would refuse as not being rows.
                with pytest.raises(ValueError, match="rows"):
                    read_embeddings(expected["prompt_embeds"])
                continue
            as_arrays += "array" in repr(found)
            assert_same(plain(found), expected)
    assert as_arrays > 300 or not is_large


@pytest.mark.parametrize("flat", [False, True])
def test_two_thousand_rows_of_4096_are_served_beyond_the_usual_limit(serve, flat):
    runner = ScriptedRunner(embedding_width=4096, batch_tokens=2000)
    client = serve(runner, limits={"body_bytes": 100_000})
    row = "97" + ",0" * 4095
    rows = ",".join([row if flat else f"[{row}]"] * 2000)
    body = f'{{"prompt_token_ids": {[0] * 2000}, "prompt_embeds": [{rows}], "top_k": 1}}'
    reply = client.http.post("/generate", content=body).json()
    assert reply["text"] == client.text(prompt="a" * 2000, temperature=0)


def peak_memory(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_large_rows_take_less_memory_than_their_text():
    raw = bytearray(json.dumps({"prompt_embeds": [[0.12345678] * 1024] * 100}).encode())
    assert peak_memory(parse_tensors, raw, Limits()) < len(raw) / 2


@pytest.mark.parametrize("layout", ["[%b]", "[[%b]]", "[[[%b]]]", "[%b,true]", "[[1],%b]"])
@pytest.mark.slow
def test_no_layout_of_embeddings_becomes_python_numbers(layout):
    raw = bytearray(b'{"prompt_embeds": %b}' % (layout.encode() % b",".join([b"1.5"] * 2**20)))

    def parse():
        with suppress(RequestError):
            assert np.size(parse_tensors(raw, Limits())["prompt_embeds"]) == 2**20

    assert peak_memory(parse) < 3.5 * len(raw)


def test_values_are_counted_as_json_reads_them_wherever_a_block_ends(monkeypatch):
    chance = random.Random(0)

    def make(depth):
        """A value, and what it counts for beyond the mark before it."""
        if not depth or chance.random() < 0.3:
            text = "".join(chance.choices('\\",:[{a\n', k=chance.randrange(6)))
            return text, text.count("[") + text.count("{")
        items, counts = zip(*(make(depth - 1) for _ in range(chance.randint(1, 4))), strict=True)
        count = sum(counts) + len(items) - 1 + measuring.COLLECTION_VALUES
        if chance.random() < 0.5:
            return items, count
        named = {f'{at}\\":': item for at, item in enumerate(items)}
        return named, count + len(items) * measuring.KEY_VALUES

    for _ in range(300):
        monkeypatch.setattr(measuring, "BLOCK_BYTES", chance.randint(1, 20))
        value, expected = make(3)
        assert measuring.count_values(bytearray(json.dumps(value).encode())) == expected


@pytest.mark.parametrize("item", ["1.5", "1000", '"ab"', "[]", "{}"])
def test_too_many_values_are_refused_by_name_before_any_is_built(item):
    raw = bytearray(b'{"n": 1, "prompt": [%b]}' % b",".join([item.encode()] * 3_000_000))

    def parse():
        with pytest.raises(RequestError, match=r"^prompt: .* limits.json_values"):
            parse_tensors(raw, Limits())

    assert peak_memory(parse) < len(raw) / 4


@pytest.mark.parametrize(
    ("layout", "item"),
    [
        (b'{"prompt_embeds": [%b1], "\xff": 1}', b"1.5,"),
        (b'{"prompt_embeds": [%b"a"]}', b'"ab",'),
        (b'{"prompt_embeds": "' + b"," * 10**6 + b'", "prompt": [%b1]}', b"[],"),
    ],
    ids=["a bad key", "strings", "commas in a string"],
)
def test_only_numbers_that_become_arrays_go_uncounted(layout, item):
    with pytest.raises(RequestError, match=r"limits\.json_values"):
        parse_tensors(bytearray(layout % (item * 100_000)), Limits(json_values=50_000))


@pytest.mark.parametrize("field", ["prompt_embeds", "metadata"])
@pytest.mark.parametrize("item", [[], {}, "a"])
def test_a_body_of_tiny_items_is_measured_without_being_built(field, item):
    raw = bytearray(json.dumps({field: [[item] * 100_000]}).encode())
    assert size_beside_embeddings(raw) >= len(raw)
    assert peak_memory(size_beside_embeddings, raw) < 2 * len(raw)


@pytest.mark.parametrize(
    "rows", [[[1, "2"]], [[1, 2], 3], [[1, math.nan]], [[[1, None]]], {"a": 1}, [True]]
)
def test_large_embeddings_that_are_not_rows_are_refused_by_name(serve, rows):
    body = json.dumps({"prompt_embeds": rows})
    padded = body[:-2] + " " * parsing.LARGE_BYTES + body[-2:]
    response = serve().http.post(COMPLETIONS, content=padded, headers=JSON)
    assert error_in(response, 400)["param"] == "prompt_embeds"


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999"])
def test_a_number_that_json_lacks_is_refused_at_any_depth(number):
    with pytest.raises(RequestError, match="not valid JSON"):
        parse_tensors(bytearray(b'{"metadata": {"a": [%b]}}' % number.encode()), Limits())

import random

import pytest

from gateway import Token
from gateway.text.detokenizer import Detokenizer

ALPHABET = [b"a", b"b", b" ", "é".encode(), "🦙".encode(), b"\xf0", b"\x80"]


def stream(pieces, stops, hidden=()):
    """What is released after each token, up to a stop."""
    detokenizer = Detokenizer(stops)
    for index, piece in enumerate(pieces):
        stopped = detokenizer.push(Token(index, piece, visible=index not in hidden), may_stop=True)
        delta = detokenizer.release(everything=stopped or index == len(pieces) - 1)
        yield delta.text, delta.tokens
        if stopped:
            return


@pytest.mark.parametrize("seed", range(20))
def test_however_text_is_cut_into_tokens_it_ends_at_the_first_stop(seed):
    chance = random.Random(seed)
    for _ in range(100):
        data = b"".join(chance.choices(ALPHABET, k=20))
        cuts = sorted(chance.sample(range(1, len(data)), chance.randrange(len(data) - 1)))
        pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        hidden = {index for index in range(len(pieces)) if chance.random() < 0.1}
        stops = ["".join(chance.choices("ab é🦙", k=chance.randint(1, 4))) for _ in range(2)]

        seen, count = b"", 0
        for index, piece in enumerate(pieces):
            seen, count = seen + piece * (index not in hidden), count + 1
            if starts := [seen.find(stop.encode()) for stop in stops if stop.encode() in seen]:
                seen = seen[: min(starts)]
                break

        texts, tokens = zip(*stream(pieces, stops, hidden), strict=True)
        assert "".join(texts) == seen.decode(errors="replace")
        assert [token.id for some in tokens for token in some] == list(range(count))


@pytest.mark.parametrize(
    ("pieces", "stops", "expected"),
    [
        ([b"a", b"b", b"c"], [], ["a", "b", "c"]),
        ([b"\xc3", b"\xa9", b"!"], [], ["", "é", "!"]),
        ([b"\xf0", b"\xf0", b"\xf0"], [], ["", "\ufffd", "\ufffd\ufffd"]),
        ([b"x", b"a", b"c", b"a"], ["ab"], ["x", "", "ac", "a"]),
    ],
)
def test_text_is_held_no_longer_than_it_must_be(pieces, stops, expected):
    assert [text for text, _ in stream(pieces, stops)] == expected

"""`keywords` for text. The tests of speech use it too."""

import numpy as np
import pytest

from gateway.testing import check_processor
from gateway.testing.scripted import TOKENIZER, ScriptedRunner, babble
from gateway_keywords import KeywordBias

END = min(TOKENIZER.end_tokens)


def between(likelier, other, gap):
    """A model that writes one text, but finds each letter of another `gap` less likely."""

    def script(ids):
        logits, at = np.full(len(TOKENIZER.pieces), -30, np.float32), len(ids) - 1
        for text, logit in [(other, -gap), (likelier, 0)]:
            logits[[*text.encode(), END][min(at, len(text))]] = logit
        return logits

    return ScriptedRunner(script)


@pytest.mark.parametrize("search", [{"temperature": 0}, {"use_beam_search": True, "best_of": 3}])
def test_a_keyword_wins_a_close_call_and_no_other(serve, search):
    body = search | {"prompt": ":", "keywords": ["Kathryn", "Zed"]}
    assert serve(between(" Cathrin", " Kathryn", 1)).text(**body) == " Kathryn"
    assert serve(between(" Cathrin", " Kathryn", 9)).text(**body) == " Cathrin"
    assert serve(between(" Cathrin", " Kathryn", 1)).text(**body, keyword_bias=0) == " Cathrin"


def test_a_long_shared_start_does_not_force_a_keywords_end(serve):
    client = serve(between(" Saint Paul", " Saint Pete", 3))
    assert client.text(prompt=":", temperature=0, keywords=["Saint Pete"]) == " Saint Paul"


@pytest.mark.parametrize("seed", range(20))
def test_a_text_keeps_a_gain_only_for_its_whole_keywords(seed):
    words = np.random.default_rng(seed).choice(["ab", "abc", "abcd", "abx", "a", "x"], 8)
    processor, total = KeywordBias(["abc", "abcde"], 2, TOKENIZER, has_rivals=True), 0
    for token in "".join(f" {word}." for word in words).encode():
        logits = np.zeros(len(TOKENIZER.pieces), np.float32)
        processor.apply(logits, None)
        total += logits[token]
        processor.advance(token)
    # The space gains half as much as each letter.
    assert total == 7 * sum(word.startswith("abc") for word in words)


def test_it_is_the_same_forked_batched_and_drafted():
    def with_spaces(tokens):
        logits = babble(tokens)
        logits[ord(" ")] = 3
        return logits

    assert check_processor(None, script=with_spaces, keywords=["a cat", "then"], keyword_bias=4)

"""What a plugin's `review_tokens` would reject is never sent."""

import numpy as np

from gateway import LogitsProcessor
from gateway.testing import ScriptedRunner
from gateway.testing.scripted import END, PIECES
from tests.support.plugins import plugin


class NoWordBad(LogitsProcessor):
    """Holds each word until it is whole."""

    request_field = "polite"

    def apply(self, logits, branch):
        pass

    def review_tokens(self, tokens):
        *_, before, last = (b" " + b"".join(it.bytes for it in tokens if it.visible)).split(b" ")
        if not tokens[-1].visible:
            return len(last) + 1, last == b"bad"
        if not last:
            return (4, True) if before == b"bad" else (0, False)
        return len(last), False


def script(tokens):
    logits = np.full(len(PIECES), -50, np.float32)
    said = bytes(tokens[2:])
    for rank, text in enumerate((b"so bad now", b"so sad now")):
        if text.startswith(said):
            logits[[*text, END][len(said)]] = 50 - 10 * rank
    return logits


def test_held_tokens_are_reviewed_at_a_limit_and_beams_are_refused(serve):
    reviewing = plugin(gateway_logits_processor=lambda: NoWordBad())
    client = serve(ScriptedRunner(script), extra={"polite": reviewing})
    asked = {"prompt": "Go", "temperature": 0}
    assert client.text(**asked, max_tokens=20) == "so sad now"
    assert client.text(**asked, max_tokens=6) == "so sad"
    assert client.text(**asked, max_tokens=20, stop=[" now"]) == "so sad"
    assert client.error(prompt="Go", use_beam_search=True, n=2)["param"] == "polite"

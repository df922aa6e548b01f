"""What a plugin's author meets: the cookbook, the contract's check, and a name that is taken."""

from collections import Counter

import numpy as np
import pytest
from pydantic import create_model

from gateway import Choice, LogitsProcessor, StartupError
from gateway.testing import babble, check_processor
from tests.support.pages import files_in
from tests.support.plugins import plugin

GREEDY = {"prompt": "Go", "temperature": 0, "max_tokens": 8}


@pytest.fixture
def cooked(serve, tmp_path):
    def start(name):
        (path := tmp_path / name).write_text(files_in("docs/cookbook.md")[name])
        return serve(plugins={path.stem: {"path": str(path)}})

    return start


def test_the_cookbooks_mask(cooked):
    client, body = cooked("lipogram.py"), {"prompt": "Go", "seed": 1, "max_tokens": 200}
    assert "e" in client.text(**body)
    assert "e" not in client.text(**body, without_letter="e")


def test_the_cookbooks_companion(cooked):
    text = ""
    for _ in range(8):
        text += chr(np.argmax(babble([*f"Go{text}".encode()]) + babble([*f"Or{text}".encode()])))
    assert cooked("blend.py").text(**GREEDY, blend_with="Or") == text


def test_the_cookbooks_search(cooked):
    client = cooked("openings.py")
    texts = client.texts(**GREEDY, n=3, distinct_openings=True)
    assert [ord(each[0]) for each in texts] == np.argsort(-babble([*b"Go"]))[:3].tolist()
    assert texts[0] == client.text(**GREEDY)


def test_the_cookbooks_transform(cooked):
    client, body = cooked("vote.py"), {"prompt": "Go", "seed": 1, "max_tokens": 1}
    [(winner, votes)] = Counter(client.texts(**body, n=15)).most_common(1)
    assert {"text": winner, "votes": votes}.items() <= client.choice(**body, vote_among=15).items()


class Counting(LogitsProcessor):
    def __init__(self):
        self.seen = []

    def apply(self, logits, branch):
        logits[97 + len(self.seen) % 23] += 4

    def advance(self, token):
        self.seen.append(token)


class SharesItsState(Counting):
    def fork(self):
        return self


def failures(make):
    fields = create_model("Fields", on=(bool, False))
    hooks = {
        "gateway_logits_processor": lambda generation: make() if "on" in generation.fields else None
    }
    report = check_processor(plugin(gateway_request_fields=lambda: fields, **hooks), on=True)
    return {each.name for each in report.results if each.outcome == "fail"}


@pytest.mark.slow
def test_the_check_passes_a_sound_processor_and_names_each_fault():
    assert not failures(Counting)
    assert failures(SharesItsState) == {"its forks are independent", "drafts change nothing"}
    assert failures(LogitsProcessor) == {"it changes the reply"}
    kept = SharesItsState()
    assert "a request leaves nothing behind" in failures(lambda: kept)


def test_a_file_replaces_the_plugin_of_its_name_and_a_clash_says_what_to_do(serve, tmp_path):
    theirs = plugin(gateway_request_fields=lambda: create_model("Fields", bad_words=(int, 0)))
    with pytest.raises(StartupError, match=r"both claim 'bad_words'.*turn a plugin off"):
        serve(extra={"theirs": theirs})
    assert serve(extra={"theirs": theirs}, plugins={"bad_words": False}).text(**GREEDY, bad_words=3)
    (path := tmp_path / "mine.py").write_text(files_in("docs/cookbook.md")["lipogram.py"])
    client = serve(plugins={"filters": {"path": str(path)}})
    assert client.text(**GREEDY, without_letter="e")
    assert client.error(**GREEDY, typical_p=0.5)["param"] == "typical_p"


class Resampling:
    """A search of a plugin's own that happens to sample as the default one does."""

    width, draws = 2, True

    def run(self, root, logits, emit):
        live, rows = [Choice(root, index) for index in range(2)], [logits] * 2
        while True:
            for choice, row in zip(live, rows, strict=True):
                for delta in choice.append(choice.draw(row), row):
                    emit(delta)
            if not (live := [each for each in live if not each.branch.finish_reason]):
                return
            rows = yield [each.branch for each in live]


@pytest.mark.parametrize(
    "fields",
    [
        {"bad_words": ["ab", "e", *(f"{it}o" for it in "abcdefghijklm")]},
        {"xtc_probability": 1, "xtc_threshold": 0.02},
    ],
    ids=["bad_words", "xtc"],
)
def test_a_plugins_search_that_samples_combines_as_the_default_one_does(serve, fields):
    body = {"prompt": "Go", "seed": 1, "n": 2, "max_tokens": 60, "logprobs": 1}
    client = serve(extra={"own": plugin(gateway_search=lambda: Resampling())})
    found = client.reply(**body, **fields)["choices"]
    assert found == serve().reply(**body, **fields)["choices"] != client.reply(**body)["choices"]

import numpy as np
import pytest

from gateway import StartupError
from gateway.testing.scripted import END, ScriptedRunner, babble, saying
from tests.support.server import user

COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def test_a_fragment_of_a_character_has_its_true_bytes(smol):
    request = {"max_tokens": 1, "temperature": 0, "logit_bias": {"187": 100}}
    choice = smol.choice(messages=user("Hi"), logprobs=True, top_logprobs=2, **request)
    [entry] = choice["logprobs"]["content"]
    assert (entry["bytes"], len(entry["top_logprobs"])) == ([0xF0], 2)
    assert smol.choice(prompt="Hi", logprobs=0, **request)["logprobs"]["tokens"] == ["bytes:\\xf0"]


@pytest.mark.parametrize(("stop", "text"), [(None, "é🦙 ok"), (" o", "é🦙")])
def test_the_entries_bytes_join_to_the_content(serve, stop, text):
    client = serve(ScriptedRunner(saying("é🦙 ok")))
    choice = client.choice(messages=user("Hi"), logprobs=True, stop=stop)
    data = bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"])
    assert data.decode() == choice["message"]["content"] == text


def test_offsets_count_characters_and_the_end_token_has_an_entry(serve):
    logprobs = serve(ScriptedRunner(saying("aéb"))).choice(prompt="Go: ", logprobs=0)["logprobs"]
    assert logprobs["tokens"] == ["a", "bytes:\\xc3", "bytes:\\xa9", "b", "<end>"]
    assert logprobs["text_offset"] == [0, 1, 1, 2, 3]


def test_logprobs_are_finite_under_the_narrowest_sampler(smol):
    request = {"prompt": "Two plus two is", "logprobs": 5, "temperature": 0.01, "top_p": 0.3}
    choices = [chunk["choices"][0] for chunk in smol.chunks(**request, max_tokens=8)]
    for choice in (*choices, smol.choice(**request, max_tokens=8)):
        values = [value for top in choice["logprobs"]["top_logprobs"] for value in top.values()]
        assert len(values) >= 5
        assert all(-100 < value <= 0 for value in values)


def test_a_token_that_the_model_rules_out_is_still_a_number(serve):
    def script(tokens):
        return np.where(np.arange(259) == END, babble(tokens), -np.inf).astype(np.float32)

    scored = serve(ScriptedRunner(script)).choice(prompt="ab", echo=True, logprobs=3, max_tokens=0)
    assert scored["logprobs"]["token_logprobs"] == [None, -9999]


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 0}, {"temperature": 0.3}, {"temperature": 1.5}, {"logit_bias": {"187": 100}}],
)
def test_logprobs_are_the_models_own_whatever_the_sampler_does(smol, reference, fields):
    prompt = "My favourite colour is"
    row = reference.logprobs(reference.tokenizer.encode(prompt))[-1]
    expected = {reference.decode([token]): row[token] for token in np.argsort(-row)[:5]}
    choice = smol.choice(prompt=prompt, logprobs=5, max_tokens=1, top_p=0.5, seed=1, **fields)
    top = dict(list(choice["logprobs"]["top_logprobs"][0].items())[:5])
    assert top == pytest.approx(expected, abs=1e-3)


def test_streamed_logprobs_join_to_the_whole_replys(fake):
    request = {"prompt": "Go", "logprobs": 2, "echo": True, "n": 2, "seed": 4, "stop": ["ab", "qr"]}
    choices = [chunk["choices"][0] for chunk in fake.chunks(**request)]
    for index, whole in enumerate(fake.reply(**request)["choices"]):
        parts = [choice["logprobs"] for choice in choices if choice["index"] == index]
        joined = {name: [entry for part in parts for entry in part[name]] for name in COLUMNS}
        assert joined == whole["logprobs"]
        assert joined["text_offset"] == list(range(18))


def test_with_the_plugin_off_only_a_real_request_for_logprobs_is_refused(serve):
    client = serve(plugins={"logprobs": False})
    assert client.error(prompt="Go", logprobs=0)["param"] == "logprobs"
    assert client.error(messages=user("Go"), logprobs=True)["param"] == "logprobs"
    assert client.choice(messages=user("Go"), logprobs=False, max_tokens=1)["logprobs"] is None
    assert client.text(prompt="Go", echo=True).startswith("Go")


def test_a_default_applies_where_it_has_a_meaning(serve):
    for default, expected in [(True, [True, False]), (3, [False, True])]:
        client = serve(model={"defaults": {"logprobs": default}})
        choices = (
            client.choice(**it, max_tokens=1) for it in ({"messages": user("Hi")}, {"prompt": "Hi"})
        )
        assert [bool(choice["logprobs"]) for choice in choices] == expected
    with pytest.raises(StartupError, match=r"defaults\.logprobs"):
        serve(model={"defaults": {"logprobs": 99}})

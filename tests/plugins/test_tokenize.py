from dataclasses import replace

import pytest

from gateway.testing.scripted import BOS, TOKENIZER, ScriptedRunner
from tests.support.agents import LAMP
from tests.support.engines import in_front_of
from tests.support.server import error_in, user


def post(client, path, **body):
    return client.http.post(path, json={"model": client.model, **body}).raise_for_status().json()


def test_ids_and_text_equal_transformers(smol, reference):
    text = "Héllo 🦙<|im_end|>"
    ids = reference.tokenizer.encode(text)
    expected = {"count": len(ids), "max_model_len": 8192, "tokens": ids, "token_strs": None}
    assert post(smol, "/tokenize", prompt=text) == expected
    assert post(smol, "/detokenize", tokens=ids) == {"prompt": text}
    assert post(smol, "/tokenize", messages=user("Hi"))["tokens"] == reference.chat_ids(user("Hi"))


def test_a_chat_is_counted_as_it_would_be_read_and_nothing_runs(serve):
    client = serve(ScriptedRunner(tokenizer=replace(TOKENIZER, prompt_prefix=(BOS,))))
    chat = {"messages": user("<end>"), "tools": [LAMP], "add_generation_prompt": False}
    ids = post(client, "/tokenize", **chat)["tokens"]
    assert not client.runner.fed
    client.reply(**chat, max_tokens=0)
    assert ids == client.runner.fed
    assert post(client, "/tokenize", **chat, add_special_tokens=True)["tokens"] == [BOS, *ids]
    assert post(client, "/tokenize", prompt="a", return_token_strs=True)["token_strs"] == [
        "<s>",
        "a",
    ]
    assert post(client, "/tokenize", prompt="a", add_special_tokens=False)["tokens"] == [97]
    with in_front_of(f"{client.url}/v1") as front:
        assert "no tokenizer" in error_in(front.http.post("/tokenize", json=chat), 400)["message"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": user("a")}, "prompt"),
        ("/tokenize", {"prompt": "a", "tools": [LAMP]}, "tools"),
        ("/tokenize", {"prompt": "a", "colour": "red"}, "colour"),
        ("/tokenize", {"messages": [{"role": "nobody", "content": ""}]}, "messages[0].role"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
def test_bad_input_is_refused_by_name(fake, path, body, param):
    assert error_in(fake.http.post(path, json=body), 400)["param"] == param


def test_what_every_route_drops_is_dropped_beside_a_prompt(serve):
    client = serve(server={"unknown_fields": "ignore"})
    plain = post(client, "/tokenize", prompt="a")
    assert post(client, "/tokenize", prompt="a", user="me", colour="red") == plain


def test_lm_eval_finds_the_tokenizers_own_tokens(serve):
    info = serve().http.get("/tokenizer_info").json()
    assert (info["bos_token"], info["eos_token"], info["pad_token"]) == ("<s>", "<end>", None)
    assert "add_generation_prompt" in info["chat_template"]

"""Fill-in-the-middle. The expected prompts are those that llama-server builds."""

import json

import numpy as np
import pytest

from gateway.testing import ScriptedRunner, saying
from gateway.testing.scripted import END
from tests.support.agents import vocabulary
from tests.support.server import error_in

HOLE = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
QWEN = vocabulary(added=[*HOLE, "<|repo_name|>", "<|file_sep|>", "<|fim_pad|>"])
STARCODER = vocabulary(control=["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
FILES = [{"filename": "a.py", "text": "A", "time": [1, 2]}, {"text": "B"}]
ASKED = {"input_prefix": "def f():\n", "prompt": "  x", "input_suffix": "\nf()", "n_predict": 40}


@pytest.fixture
def coder(serve):
    def start(*reply, tokenizer=QWEN, **capacity):
        def script(tokens):
            logits = np.full(len(tokenizer.pieces), -50, np.float32)
            said = tokens[max(at for at, it in enumerate(tokens) if it > 258) + 1 :]
            logits[[*ids, END][len(said)]] = 50
            return logits

        ids = tokenizer.encode("".join(reply), control=True)
        client = serve(
            ScriptedRunner(script, tokenizer=tokenizer, **capacity),
            model={"defaults": {"prompt_lookup": False}},
        )
        client.read = lambda: b"".join(tokenizer.pieces[it] for it in client.runner.fed).decode()
        return client

    return start


def infill(client, **body):
    return client.http.post("/infill", json=ASKED | body).raise_for_status().json()


@pytest.mark.parametrize(
    ("tokenizer", "prompt"),
    [
        (
            QWEN,
            "<|repo_name|>myproject\n<|file_sep|>a.py\nA<|file_sep|>tmp\nB<|file_sep|>filename\n"
            "<|fim_prefix|>def f():\n  x<|fim_suffix|>\nf()<|fim_middle|>",
        ),
        (
            STARCODER,
            "\n\n--- snippet ---\n\nA\n\n--- snippet ---\n\nB"
            "<fim_prefix>def f():\n  x<fim_suffix>\nf()<fim_middle>",
        ),
    ],
    ids=["qwen", "starcoder"],
)
def test_infill_builds_the_prompt_from_the_models_own_tokens(coder, tokenizer, prompt):
    client = coder(" = 1", tokenizer=tokenizer)
    reply = infill(client, input_extra=FILES)
    assert client.read() == f"{prompt} = 1"
    assert (reply["content"], reply["stop_type"], reply["truncated"]) == (" = 1", "eos", False)


def test_a_suffix_works_in_completions_and_in_ollamas_generate(coder):
    for prefix, path in ("a", "/v1/completions"), ("", "/v1/completions"), ("a", "/api/generate"):
        client = coder("b<|file_sep|>c")
        response = client.http.post(
            path, json={"prompt": prefix, "suffix": "<|fim_pad|>", "stream": False}
        )
        assert '":"b"' in response.text
        assert client.read() == f"<|fim_prefix|>{prefix}<|fim_suffix|><|fim_pad|><|fim_middle|>b"
        assert QWEN.markers["<|fim_pad|>"] not in client.runner.fed
    assert client.text(prompt="a", suffix="c", guided_choice=["x"], use_beam_search=True) == "x"
    assert client.error(prompt=[1], suffix="c")["param"] == "suffix"


def test_what_llama_vim_sends(coder):
    client = coder(" = 1\n  y = 2\n\n  z\nf()", context_length=128)
    editor = {"id_slot": 0, "top_k": 40, "top_p": 0.9, "stop": [], "cache_prompt": True}
    editor |= {"samplers": ["top_k", "top_p", "infill"], "t_max_prompt_ms": 500}
    fields = ["content", "timings/predicted_n", "truncated"]
    files = [{"text": "old" * 20}, {"filename": "new", "text": "N"}]
    replies = infill(
        client, **editor, n_cmpl=2, n_indent=2, response_fields=fields, input_extra=files
    )
    assert replies == [dict(zip(fields, [" = 1\n  y = 2\n\n  z\n", 19, True], strict=True))] * 2
    assert "myproject\n<|file_sep|>new\nN" in client.read()
    assert infill(client, t_max_predict_ms=1e-6)["content"] == " = 1\n"
    assert infill(client, n_predict=0, input_prefix="", input_suffix="")["content"] == ""
    frames = client.http.post("/infill", json=ASKED | {"stream": True, "stop": "y"}).text
    *pieces, last = (json.loads(it.removeprefix("data: ")) for it in frames.split("\n\n")[:-1])
    assert "".join(it["content"] for it in pieces) == " = 1\n  "
    assert (last["stop"], last["stopping_word"]) == (True, "y")


def test_a_model_with_no_such_tokens_says_so(serve):
    client = serve(ScriptedRunner(saying("a")))
    assert "no tokens for filling" in client.error(prompt="a", suffix="b")["message"]
    assert error_in(client.http.post("/infill", json=ASKED), 400)["param"] == "input_suffix"
    assert client.text(prompt="Go", suffix="", temperature=0) == "a"


def test_ollamas_clients_learn_that_a_model_fills_gaps(coder, serve):
    for client, can in ((coder(), True), (serve(), False)):
        shown = client.http.post("/api/show", json={"model": "fake"}).json()
        assert ("insert" in shown["capabilities"], ".Suffix" in shown["template"]) == (can, can)

"""The docs' table of features says which way each request really goes."""

from contextlib import contextmanager

import pytest
from pydantic import create_model

from gateway import LogitsProcessor
from tests.support.agents import tool
from tests.support.engines import standing_in, way
from tests.support.pages import page
from tests.support.plugins import plugin
from tests.support.server import float32, running, user

CHAT = {"prompt": None, "messages": user("Hi")}
ROWS = {
    "`stop`, `temperature`, `top_p`": {"stop": "a", "temperature": 0.5, "top_p": 0.9},
    "`n`": {"n": 2},
    "`top_k`": {"top_k": 5},
    "`min_p`": {"min_p": 0.1},
    "`seed`": {"seed": 1},
    "`logit_bias`": {"logit_bias": {"65": 1}},
    "`presence_penalty`, `frequency_penalty`": {"presence_penalty": 1, "frequency_penalty": 1},
    "`repetition_penalty`": {"repetition_penalty": 1.2},
    "`min_tokens`": {"min_tokens": 1},
    "`best_of`": {"best_of": 2},
    "`logprobs`, greedy": {"logprobs": 1, "temperature": 0},
    "`logprobs`, sampled": {"logprobs": 1, "temperature": 0.7},
    "`echo`": {"echo": True},
    "`echo` with `logprobs`": {"echo": True, "logprobs": 1, "temperature": 0},
    "`response_format`, in a chat": {"response_format": {"type": "json_object"}, **CHAT},
    "`structured_outputs`": {"structured_outputs": {"regex": "a"}},
    "`guided_json`, `guided_regex`, `guided_choice`": {"guided_regex": "a"},
    "`guided_grammar`": {"guided_grammar": 'root ::= "a"'},
    "`tools`": {"tools": [tool("f")], **CHAT},
    "`use_beam_search`": {"use_beam_search": True, "n": 2},
    "`prompt_embeds`": {"prompt": "", "prompt_embeds": [[0.5] * 64]},
    "A plugin's logits processor": {"mine": True},
}
MINE = plugin(
    gateway_request_fields=lambda: create_model("Fields", mine=(bool, False)),
    gateway_logits_processor=lambda generation: generation.fields.get("mine") and LogitsProcessor(),
)


def documented():
    """For each column, its cells by row."""
    lines = page("docs/backends.md").partition("## Features")[2].split("\n\n")
    head, _, *rows = next(each for each in lines if each.startswith("|")).splitlines()
    head, *rows = ([cell.strip() for cell in row.split("|")[1:-1]] for row in (head, *rows))
    return {name: {row[0]: row[at] for row in rows} for at, name in enumerate(head) if at}


def start(model, **config):
    return running({"models": {"m": model}, **config}, {"mine": MINE})


@contextmanager
def backend(name, folder):
    if name in ("llama_cpp", "torch", "mlx", "tensorrt_llm"):
        with standing_in(), start(float32(folder, name)) as client:
            yield client
    elif name == "overlap_scheduler":
        with standing_in(), start(float32(folder, "tensorrt_llm", **{name: True})) as client:
            yield client
    else:
        options = {"profile": name, "tokenizer": str(folder)}
        options |= {} if name == "gateway" else {"top_logprobs": 5}
        with (
            start(float32(folder, "torch"), server={"unknown_fields": "ignore"}) as behind,
            start({"source": f"{behind.url}/v1", "options": options}) as client,
        ):
            yield client


@pytest.mark.parametrize("column", documented())
def test_the_table_of_features_is_true(toy, column):
    for name in column.split("`")[1::2]:
        with backend(name, toy()) as client:
            usual = {"prompt": "Go", "max_tokens": 2}
            found = {row: way(client.post(usual | fields)) for row, fields in ROWS.items()}
        assert found == documented()[column], name

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from gateway import LogitsProcessor, hookimpl
from gateway.testing.scripted import END, ScriptedRunner, babble, saying
from tests.support.lazy import torch
from tests.support.reference import Reference
from tests.support.server import Client, float32, running, text_of, user, wait_until

BEAMS = {"use_beam_search": True}


def transformers_beams(reference, ids, width, count, **options):
    """Each result's tokens, without the padding after an end token, and its score."""
    prompt = torch.tensor([ids])
    output = reference.model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        num_beams=width,
        num_return_sequences=count,
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    lengths = (output.beam_indices >= 0).sum(1)
    tokens = [
        row[len(ids) :][:n].tolist() for row, n in zip(output.sequences, lengths, strict=True)
    ]
    return tokens, output.sequences_scores.tolist()


def test_sixteen_beams_equal_transformers(smol, reference):
    ids = reference.tokenizer.encode("A good name for a boat is")
    tokens, scores = transformers_beams(reference, ids, 16, 16, max_new_tokens=6)
    choices = smol.reply(prompt=ids, n=16, max_tokens=6, length_penalty=1.0, **BEAMS)["choices"]
    assert [choice["text"] for choice in choices] == list(map(reference.decode, tokens))
    assert [choice["beam_score"] for choice in choices] == pytest.approx(scores, abs=1e-3)


def test_a_chat_whose_beams_end_equals_transformers_with_true_logprobs(smol, reference):
    messages = user("What is the capital of France? Be brief.")
    ids = reference.chat_ids(messages)
    tokens, _ = transformers_beams(reference, ids, 3, 2, max_new_tokens=12)
    reply = smol.sdk.chat.completions.create(
        model=smol.model,
        messages=messages,
        n=2,
        max_tokens=12,
        logprobs=True,
        temperature=0.7,
        top_p=0.5,
        extra_body={"best_of": 3, "top_k": 1, **BEAMS},
    )
    assert [choice.message.content for choice in reply.choices] == [*map(reference.decode, tokens)]
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.completion_tokens == sum(map(len, tokens))
    found = [entry.logprob for entry in reply.choices[0].logprobs.content]
    assert found == pytest.approx(reference.scores(ids + tokens[0])[len(ids) - 1 : -1], abs=0.01)


@pytest.fixture(scope="module")
def tiny(toy):
    with running({"models": {"m": float32(toy(), "torch")}}) as client:
        yield client, Reference(toy())


@pytest.mark.parametrize("seed", range(40))
def test_any_settings_equal_transformers(tiny, seed):
    client, reference = tiny
    chance = random.Random(seed)
    ids, width = chance.choices(range(97, 123), k=5), chance.randint(2, 5)
    count, longest = chance.randint(1, width), chance.randint(1, 14)
    shared = {
        "length_penalty": chance.choice([-1.0, 0.0, 0.5, 1.0, 2.0]),
        "early_stopping": chance.choice([False, True, "never"]),
        "repetition_penalty": chance.choice([1.0, 1.0, 1.3]),
    }
    bias = {END: chance.uniform(2, 4.5), chance.randrange(1, 256): 2.0}
    least, also_ends = chance.randint(0, longest // 3), chance.sample(range(1, 256), seed % 3 * 9)
    _, scores = transformers_beams(
        reference,
        ids,
        width,
        count,
        max_new_tokens=longest,
        min_new_tokens=least,
        eos_token_id=[END, *also_ends],
        sequence_bias=[[[token], amount] for token, amount in bias.items()],
        **shared,
    )
    choices = client.reply(
        prompt=ids,
        n=count,
        best_of=width,
        max_tokens=longest,
        min_tokens=least,
        stop_token_ids=also_ends,
        logit_bias=bias,
        **shared | BEAMS,
    )["choices"]
    assert [choice["beam_score"] for choice in choices] == pytest.approx(scores, rel=1e-4, abs=1e-4)


def test_beams_end_at_a_stop_string(smol):
    choices = smol.reply(prompt="Monday, Tuesday,", n=3, stop=",", max_tokens=20, **BEAMS)[
        "choices"
    ]
    assert (choices[0]["text"], choices[0]["finish_reason"]) == (" Wednesday", "stop")
    assert not any("," in choice["text"] for choice in choices)


def test_widths_differ_by_request_and_share_batches_with_sampling(serve):
    client = serve(ScriptedRunner(delay=0.003))
    requests = [{"n": n, **BEAMS} for n in (1, 2, 4)] + [{"temperature": 0}]

    def ask(request):
        with closing(Client(client.url)) as own:
            return own.texts(prompt="The train left", max_tokens=100, **request)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(ask, requests))
    assert max(map(len, client.runner.batches)) > 4
    client.runner.delay = 0
    assert together == list(map(ask, requests))
    assert together[0] == together[3]


@pytest.mark.parametrize("can_trim", [True, False])
def test_the_prompt_is_read_once_and_each_step_feeds_one_token_for_each_beam(serve, can_trim):
    client = serve(ScriptedRunner(can_trim=can_trim))
    client.reply(prompt="x" * 500, n=4, max_tokens=32, **BEAMS)
    assert len(client.runner.fed) == 500 + 4 * 31


@pytest.mark.parametrize("seed", range(12))
def test_a_stream_equals_the_whole_reply(serve, seed):
    def script(tokens):
        logits = 2 * babble(tokens)
        logits[END] = 4
        return logits

    client = serve(ScriptedRunner(script))
    request = {"prompt": [seed], "n": 1 + seed % 3, "best_of": 3, "max_tokens": 30, "stop": "ab"}
    request |= {"presence_penalty": 0.5, "length_penalty": seed % 4, **BEAMS}
    whole, chunks = client.reply(**request)["choices"], client.chunks(**request)
    assert [text_of(chunks, each["index"]) for each in whole] == [each["text"] for each in whole]
    ends = [each for chunk in chunks for each in chunk["choices"] if each["finish_reason"]]
    assert [(each["index"], each["beam_score"]) for each in ends] == [
        (each["index"], each["beam_score"]) for each in whole
    ]


def test_settled_text_is_streamed_and_a_client_that_leaves_ends_the_search(serve):
    client = serve(ScriptedRunner(delay=0.002))
    request = {"prompt": "Go", "n": 2, "max_tokens": 4000, "stream": True, **BEAMS}
    with client.http.stream("POST", "/v1/completions", json=request) as stream:
        assert any('"index":1' in line for line in stream.iter_lines())
    wait_until(lambda: not client.gateway.models[0].generator._worker._scheduled)
    assert len(client.runner.batches) < 3000


def test_a_beam_that_a_processor_leaves_no_token_is_dropped(serve):
    class NothingAfter(LogitsProcessor):
        def apply(self, logits, branch):
            if branch.ids[-1] == ord("!"):
                logits.fill(-np.inf)

    class Plugin:
        @hookimpl
        def gateway_logits_processor(self):
            return NothingAfter()

    client = serve(ScriptedRunner(saying("!")), extra={"picky": Plugin})
    assert all(map(str.islower, client.texts(prompt="Go", n=2, max_tokens=3, **BEAMS)))
    assert client.error(prompt="Go", **BEAMS)["param"] == "use_beam_search"


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"n": 13, **BEAMS}, "n", "width of 13 is over this server's limit of 12"),
        ({"best_of": 13, **BEAMS}, "best_of", "width of 13"),
        ({"n": 9, **BEAMS}, "n", "width of 9, and this model runs at most 8"),
        ({"length_penalty": 2}, "length_penalty", "needs `use_beam_search: true`"),
        ({"early_stopping": True}, "early_stopping", "needs `use_beam_search: true`"),
        ({"early_stopping": "soon", **BEAMS}, "early_stopping", "should be"),
        ({"length_penalty": 1e9, **BEAMS}, "length_penalty", "10"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(serve, fields, param, words):
    client = serve(plugins={"beam_search": {"max_width": 12}})
    error = client.error(prompt="Go", stream=True, **fields)
    assert error["param"] == param
    assert words in error["message"]
    assert client.text(prompt="Go", length_penalty=1, early_stopping=False)


def test_a_default_that_needs_another_field_waits_for_it(serve):
    client = serve(model={"defaults": {"length_penalty": 0, "top_logprobs": 2}})
    assert not client.choice(messages=user("Go"), max_tokens=4)["logprobs"]
    choice = client.choice(messages=user("Go"), max_tokens=4, logprobs=True, **BEAMS)
    entries = choice["logprobs"]["content"]
    assert choice["beam_score"] == pytest.approx(sum(each["logprob"] for each in entries))
    assert len(entries[0]["top_logprobs"]) == 2

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from gateway.testing.scripted import BOS, TOKENIZER, ScriptedRunner, saying
from tests.support.process import gateway_process, peak_memory
from tests.support.server import BACKENDS, Client, text_of, user

SCORING = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}


def test_a_prompts_logprobs_equal_a_forward_pass_even_when_it_is_cached(smol, reference):
    prompt = "Snow is white and grass is green. " * 12
    ids = reference.tokenizer.encode(prompt)
    rows = reference.logprobs(ids)
    for _ in range(2):
        reply = smol.reply(prompt=prompt, **SCORING)
        logprobs = reply["choices"][0]["logprobs"]
        assert {len(column) for column in logprobs.values()} == {reply["usage"]["total_tokens"]}
        first, *scores = logprobs["token_logprobs"]
        assert (first, logprobs["top_logprobs"][0]) == (None, None)
        assert scores == pytest.approx([*reference.scores(ids), rows[-1].max()], abs=1e-3)
        tops = logprobs["top_logprobs"][1:]
        greedy = [score == max(top.values()) for score, top in zip(scores, tops, strict=True)]
        assert greedy == [*(rows.argmax(-1)[:-1] == ids[1:]), True]


def test_max_tokens_zero_scores_the_prompt_alone(smol):
    reply = smol.reply(prompt="The lamp is on", echo=True, logprobs=0, max_tokens=0)
    [choice] = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("The lamp is on", "length")
    assert reply["usage"]["completion_tokens"] == 0
    assert choice["logprobs"]["tokens"] == ["The", " lamp", " is", " on"]
    assert choice["logprobs"]["text_offset"] == [0, 3, 8, 11]


@pytest.mark.parametrize("bias", [{}, {"2": 100}])
def test_a_batch_of_token_arrays_is_scored_as_it_is_given(smol, bias):
    stem = [504, 3575, 282, 4649, 314]
    reply = smol.reply(prompt=[[*stem, 7042], [*stem, 7268]], seed=1234, logit_bias=bias, **SCORING)
    paris, rome = (choice["logprobs"]["token_logprobs"] for choice in reply["choices"])
    assert reply["choices"][1]["text"].startswith("The capital of France is Rome")
    assert reply["usage"]["prompt_tokens"] == 12
    assert len(paris) == len(rome) == 7
    assert paris[5] > rome[5]


def test_the_echo_is_the_text_that_was_sent_whatever_the_tokenizer_made_of_it(smol, serve):
    # SmolLM2 has no token for the byte 0x04.
    prompt = "a\x04\x04<|im_end|> b" + "\x04" * 12 + " c d"
    choice = smol.choice(prompt=prompt, echo=True, logprobs=0, max_tokens=0)
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (prompt, [0, 3, 13, 27, 29])
    with_bos = serve(ScriptedRunner(tokenizer=replace(TOKENIZER, prompt_prefix=(BOS,))))
    choice = with_bos.choice(prompt="<b>", echo=True, logprobs=0, max_tokens=0)
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("<b>", [0, 0, 1, 2])


@pytest.mark.parametrize("backend", BACKENDS)
def test_scoring_a_long_prompt_takes_little_memory(mini_folder, backend):
    # All the logits at once would take 600 MB.
    request = {"prompt": " cat" * 3000, "echo": True, "max_tokens": 1}
    with (
        gateway_process(str(mini_folder), "--backend", backend) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        client = Client(process.url)
        client.reply(**request)
        with peak_memory(process) as samples:
            scoring = pool.submit(client.choice, **request, logprobs=5)
            assert client.reply(prompt="Hi", max_tokens=1)["usage"]["completion_tokens"] == 1
            assert len(scoring.result()["logprobs"]["tokens"]) == 3001
    assert max(samples) - samples[0] < 100e6


def test_every_choice_of_every_prompt_is_echoed(fake):
    request = {"prompt": ["Go", "On"], "n": 2, "seed": 1, "stop": "o"}
    plain = fake.texts(**request)
    expected = [prompt + text for prompt, text in zip(["Go", "Go", "On", "On"], plain, strict=True)]
    assert fake.texts(**request, echo=True) == expected
    chunks = fake.chunks(**request, echo=True)
    assert [text_of(chunks, index) for index in range(4)] == expected


@pytest.mark.parametrize(
    ("role", "fields", "expected"),
    [
        ("user", {}, "!"),
        ("assistant", {}, "Well!"),
        ("assistant", {"continue_final_message": True}, "Well!"),
        ("user", {"add_generation_prompt": False}, "Well!"),
    ],
)
def test_chat_echoes_the_last_message_when_its_role_is_the_replys(serve, role, fields, expected):
    client = serve(ScriptedRunner(saying("!")))
    request = {"messages": [*user("Hi"), {"role": role, "content": "Well"}], "n": 2, **fields}
    assert client.texts(**request, echo=True) == [expected] * 2
    assert text_of(client.chunks(**request, echo=True), 1) == expected
    usage = client.reply(**request, echo=True, logprobs=True)["usage"]
    assert usage == client.reply(**request)["usage"]


@pytest.mark.parametrize("together", [True, False])
def test_a_shared_context_is_scored_once(serve, together):
    prompts = [f"{'The ferry left. ' * 6}{ending}" for ending in ("Go", "On", "Up")]
    request = {"echo": True, "logprobs": 1, "max_tokens": 0}
    client, cold = serve(server={"api_keys": ["a", "b"]}), serve(model={"deterministic": True})
    batches = [prompts] if together else prompts
    found = [
        it
        for each in batches
        for it in client.with_key("a").reply(prompt=each, **request)["choices"]
    ]
    expected = cold.reply(prompt=prompts, **request)["choices"]
    assert [each["logprobs"] for each in found] == [each["logprobs"] for each in expected]
    assert len(client.runner.fed) < len(prompts[0]) + 10

    # Neither more alternatives than were kept, nor another key, can be served from those.
    for key, top in (("a", 2), ("b", 1)):
        client.runner.batches.clear()
        client.with_key(key).reply(prompt=prompts[0], **request | {"logprobs": top})
        assert sum(feed.logits for batch in client.runner.batches for feed in batch) == len(
            prompts[0]
        )
    assert client.with_key("a").choice(prompt=prompts[0], **request) == expected[0]

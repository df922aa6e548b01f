"""The sampling fields, on a real model where what it says matters, and else on a tiny one."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.reference import CAT
from tests.support.server import text_of, user

CATS = {"prompt": "Pets:", "temperature": 0, "logit_bias": {CAT: 100}}


@pytest.mark.parametrize("question", ["Where is New York?", "Write a haiku about 3 crows 🐦."])
def test_greedy_chat_equals_transformers(smol, reference, question):
    ids = reference.chat_ids(user(question))
    expected = reference.greedy(ids, 24)
    reply = smol.sdk.chat.completions.create(
        model=smol.model, messages=user(question), temperature=0, max_tokens=24, logprobs=True
    )
    assert reply.choices[0].message.content == reference.decode(expected)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), len(expected))
    logprobs = [entry.logprob for entry in reply.choices[0].logprobs.content]
    scores = reference.scores(ids + expected)[len(ids) - 1 :]
    assert logprobs == pytest.approx(scores[: len(logprobs)], abs=1e-3)


def test_repetition_penalty_equals_transformers(smol, reference):
    prompt = "The cat sat on the mat. The cat sat on the"
    ids = reference.tokenizer.encode(prompt)
    expected = reference.decode(reference.greedy(ids, 16, repetition_penalty=1.5))
    assert smol.text(prompt=prompt, temperature=0, repetition_penalty=1.5) == expected
    assert smol.text(prompt=prompt, temperature=0) != expected


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 1.2), (-1.5, -1)])
def test_presence_and_frequency_penalties_follow_openais_formula(
    smol, reference, presence, frequency
):
    prompt = reference.tokenizer.encode("one one one two one one one two one")
    request = {"prompt": prompt, "temperature": 0, "max_tokens": 10, "token_events": {}}
    choice = smol.choice(**request, presence_penalty=presence, frequency_penalty=frequency)
    output = [each["id"] for each in choice["token_events"]]
    rows = reference.logprobs(prompt + output)[len(prompt) - 1 : -1]
    assert rows.argmax(axis=1).tolist() != output
    for at, logits in enumerate(rows):
        for token in set(output[:at]):
            logits[token] -= presence + frequency * output[:at].count(token)
    assert rows.argmax(axis=1).tolist() == output


@pytest.mark.parametrize(
    "narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}]
)
def test_each_filter_at_its_narrowest_is_greedy(mini, narrow):
    request = {"prompt": "A list of words:", "max_tokens": 8, "seed": 1}
    greedy = mini.text(**request, temperature=0)
    assert mini.text(**{"temperature": 2, **request, **narrow}) == greedy


def test_top_k_of_zero_or_minus_one_is_no_filter(mini):
    request = {"prompt": "A list of words:", "max_tokens": 8, "seed": 1, "temperature": 1.5}
    unfiltered = mini.text(**request)
    assert mini.text(**request, top_k=0) == mini.text(**request, top_k=-1) == unfiltered
    assert mini.text(**request, top_k=2) != unfiltered


def test_n_gives_different_choices_that_a_seed_repeats(mini, reference):
    request = {"messages": user("Invent a pet name."), "n": 3, "temperature": 1.2, "seed": 5}
    reply = mini.reply(**request, max_tokens=16, ignore_eos=True)
    texts = [choice["message"]["content"] for choice in reply["choices"]]
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
    assert len(set(texts)) == 3
    assert mini.texts(**request, max_tokens=16, ignore_eos=True) == texts
    assert reply["usage"]["prompt_tokens"] == len(reference.chat_ids(request["messages"]))
    assert reply["usage"]["completion_tokens"] == 3 * 16


@pytest.mark.parametrize(
    "prompt", [{"prompt": "A random word list:"}, {"messages": user("Ramble.")}]
)
def test_a_seed_repeats_and_no_seed_varies(mini, prompt):
    request = {**prompt, "max_tokens": 6, "min_tokens": 6, "temperature": 1.3}
    texts = [mini.text(**request, seed=seed) for seed in (0, 1, -1)]
    assert len(set(texts)) == 3
    assert mini.text(**request, seed=0) == text_of(mini.chunks(**request, seed=0)) == texts[0]
    assert mini.text(**request) != mini.text(**request)


def test_other_traffic_does_not_use_up_a_requests_random_numbers(mini):
    def sample(seed):
        return mini.text(prompt="Describe a harbour at dawn.", seed=seed, max_tokens=12)

    alone = sample(3)
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(sample, [None, 3] * 4))
    assert texts[1::2] == [alone] * 4


def test_best_of_returns_the_likeliest_samples_first(mini):
    request = {"prompt": "My dog is", "seed": 2, "max_tokens": 6, "logprobs": 0}
    samples = mini.reply(**request, n=5)["choices"]

    def mean(choice):
        scores = choice["logprobs"]["token_logprobs"]
        return sum(scores) / len(scores)

    best = [choice["text"] for choice in sorted(samples, key=mean, reverse=True)[:2]]
    assert best != [choice["text"] for choice in samples[:2]]
    assert mini.texts(**request, n=2, best_of=5) == best
    chunks = mini.chunks(**request, n=2, best_of=5)
    assert [text_of(chunks, index) for index in (0, 1)] == best


def test_the_start_of_a_stop_string_never_leaks(mini):
    request = {**CATS, "stop": ["t ca"], "max_tokens": 6}
    chunks, whole = mini.chunks(**request), mini.choice(**request)
    assert text_of(chunks) == whole["text"] == " ca"
    assert chunks[-1]["choices"][0]["finish_reason"] == whole["finish_reason"] == "stop"


def test_max_completion_tokens_ends_with_one_length(mini):
    *chunks, last = mini.chunks(
        messages=user("Hi"),
        max_completion_tokens=3,
        max_tokens=9,
        stream_options={"include_usage": True},
        logit_bias={CAT: 100},
    )
    assert last["usage"]["completion_tokens"] == 3
    reasons = [chunk["choices"][0]["finish_reason"] for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + ["length"]


def test_four_streams_at_once_all_finish(smol):
    with ThreadPoolExecutor(4) as pool:
        streams = [pool.submit(smol.chunks, **CATS, max_tokens=40) for _ in range(4)]
        assert smol.model in [model.id for model in smol.sdk.models.list()]
        assert not any(stream.done() for stream in streams)
    for stream in streams:
        assert text_of(stream.result()) == " cat" * 40
        assert stream.result()[-1]["choices"][0]["finish_reason"] == "length"


def test_a_follow_up_turn_reuses_the_conversation(smol):
    messages = user("Name one river in Peru.")
    first = smol.reply(messages=messages, temperature=0, max_tokens=10)
    messages += [first["choices"][0]["message"], *user("Another?")]
    second = smol.reply(messages=messages, max_tokens=1)
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert first["usage"]["total_tokens"] - 1 <= cached < second["usage"]["prompt_tokens"]


def test_a_prompt_beyond_the_context_is_refused_before_the_stream(smol, reference):
    messages = user(" cat" * 9000)
    error = smol.error(messages=messages, max_tokens=8, stream=True)
    assert error["code"] == "context_length_exceeded"
    assert str(len(reference.chat_ids(messages))) in error["message"]
    assert "8192" in error["message"]

"""What a user can count on, whichever local backend runs the model."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from gateway import StartupError
from tests.support.gguf_files import as_gguf
from tests.support.reference import Reference
from tests.support.server import BACKENDS, float32, running, user


def test_one_process_serves_both_at_once_and_they_agree(both, reference):
    messages = user("Explain why the sea is salty.")
    request = {"messages": messages, "temperature": 0, "max_tokens": 24, "logprobs": True}
    with ThreadPoolExecutor(2) as pool:
        choices = list(pool.map(lambda name: both.choice(model=name, **request), BACKENDS))
    ids = reference.chat_ids(messages)
    output = reference.greedy(ids, 24)
    for choice in choices:
        assert choice["message"]["content"] == reference.decode(output)
        scores = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert scores == pytest.approx(reference.scores(ids + output)[-24:], abs=1e-3)
    seeded = {"prompt": "A list of words:", "seed": 4, "top_p": 0.9, "n": 2, "max_tokens": 8}
    assert both.texts(model="torch", **seeded) == both.texts(model="llama_cpp", **seeded)


def test_both_read_the_same_vocabulary(both):
    first, second = (model.tokenizer for model in both.gateway.models)
    for name in vars(first).keys() - {"encode"}:
        assert getattr(first, name) == getattr(second, name), name
    for control in (True, False):
        text = "Grüße  12 🐦\n\n<|im_end|> x"
        assert first.encode(text, control=control) == second.encode(text, control=control)


@pytest.mark.parametrize(
    ("backend", "architecture"), [("llama_cpp", "mamba"), ("torch", "mamba"), ("torch", "rwkv")]
)
def test_a_recurrent_model_resumes_a_chat_whose_history_was_rewritten(toy, backend, architecture):
    folder = toy(architecture)
    source = as_gguf(folder) if backend == "llama_cpp" else folder
    reference, history = Reference(folder), user("Tell me of the harbour at dawn.")
    lasting = len(reference.chat_ids(history, add_generation_prompt=False))
    request = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "n": 2}
    with running({"models": {"m": {"source": str(source), "backend": backend}}}) as client:
        client.reply(messages=history, **request)
        for messages in (
            history,
            [*history, {"role": "assistant", "content": "Hm."}, *user("So?")],
        ):
            reply = client.reply(messages=messages, **request)
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == lasting
            expected = reference.greedy(reference.chat_ids(messages), 8, eos_token_id=None)
            for choice in reply["choices"]:
                assert choice["message"]["content"] == reference.decode(expected)


@cache
def greedy_scores(source, prompt, count):
    reference = Reference(source)
    return reference.scores([*prompt, *reference.greedy(prompt, count, eos_token_id=None)])[-count:]


@pytest.mark.parametrize(
    "options",
    [
        {"cache_tokens": 256, "max_sequences": 5},
        {"cache_tokens": 300, "max_sequences": 256, "batch_tokens": 1},
        {"max_sequences": 1, "batch_tokens": 65536},
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_concurrent_requests_get_the_same_answers_at_the_edges_of_the_options(
    toy, backend, options
):
    chance = random.Random(0)
    prompts = [[7] * chance.randint(1, 90) + chance.choices(range(3, 250), k=30) for _ in range(10)]
    request = {"n": 3, "temperature": 0, "max_tokens": 40, "ignore_eos": True, "logprobs": 0}
    model = float32(toy(), backend, **options)
    with running({"models": {"tiny": model}}) as client, ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(lambda prompt: client.reply(prompt=prompt, **request), prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = greedy_scores(toy(), tuple(prompt), 40)
        for choice in reply["choices"]:
            assert np.allclose(choice["logprobs"]["token_logprobs"], expected, atol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_in_deterministic_mode_cold_warm_and_batched_runs_are_equal_to_the_bit(
    mini_folder, backend
):
    request = {"prompt": "Describe a harbour at dawn.", "temperature": 0, "seed": 3, "logprobs": 1}
    request |= {"max_tokens": 10, "min_tokens": 10}
    with running(
        {
            "models": {
                "mini": {"source": str(mini_folder), "backend": backend, "deterministic": True}
            }
        }
    ) as client:
        cold = client.choice(**request)
        client.reply(prompt="Describe a harbour. " * 10, n=3, max_tokens=4)
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda _: client.choice(**request), range(4))) == [cold] * 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_limits_that_the_model_cannot_meet_are_refused(load, toy, backend):
    with pytest.raises(StartupError, match="context_length: the model reads at most 1024"):
        load(toy(), backend=backend, context_length=1025)
    with pytest.raises(StartupError, match="cache_tokens: should be at least"):
        load(toy(), backend=backend, context_length=200, cache_tokens=100)

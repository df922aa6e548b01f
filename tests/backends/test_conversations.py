"""Long conversations on each shape of model and each engine, with transformers as the reference."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import numpy as np
import peft
import pytest
import torch
import transformers

from gateway.testing import check
from tests.support.checkpoints import byte_tokenizer
from tests.support.gguf_files import as_gguf
from tests.support.long_conversations import (
    CONVERSATIONS,
    Writer,
    one_system_prompt,
    prefilled,
    restart,
    six_agents_in_a_small_cache,
    two_edits,
)
from tests.support.reference import SMOL, Reference
from tests.support.server import BACKENDS, float32, running, user
from tests.support.shapes import SHAPES, save_shape

WINDOW = 128
LETTERS = dict.fromkeys(range(ord("a"), ord("z") + 1), 100)  # So a reply's text gives its ids.
on_each_shape = pytest.mark.parametrize("shape", SHAPES)
on_each_backend = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def make(shape, *, has_words=False):
        tokenizer = (
            transformers.AutoTokenizer.from_pretrained(SMOL) if has_words else byte_tokenizer()
        )
        return save_shape(tmp_path_factory.mktemp(shape), tokenizer, shape, window=WINDOW)

    return make


def settings(folder, backend, **options):
    if backend == "torch" or folder.name.startswith("plain"):
        return float32(folder, backend, **options)
    return {"source": str(as_gguf(folder)), "options": options}


def tokens(seed, count):
    return np.random.default_rng(seed).integers(3, 250, count).tolist()


def cached_in_a_right_reply(client, reference, prompt, **fields):
    """Holds each choice's logprobs to transformers', and returns how many tokens were cached."""
    body = {"max_tokens": 5, "logprobs": 0, "seed": 1, "logit_bias": LETTERS, **fields}
    reply = client.reply(prompt=prompt, **body)
    for choice in reply["choices"]:
        expected = reference.scores([*prompt, *choice["text"].encode()])[len(prompt) - 1 :]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=0.01)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


# A hybrid can reuse the least, so it has them all. The others have those where their caches differ.
PREFILLS = [
    *(("hybrid", write) for write in CONVERSATIONS.values()),
    *(("windowed", write) for write in (one_system_prompt, two_edits, restart)),
    *(("plain", write) for write in (six_agents_in_a_small_cache, restart)),
]


@pytest.mark.parametrize(("shape", "write"), PREFILLS)
def test_a_conversation_is_prefilled_once(folder_of, shape, write):
    @contextmanager
    def start(cache_tokens):
        model = settings(folder, "llama_cpp", cache_tokens=cache_tokens)
        with running({"models": {"m": model}}) as client:
            yield client.http

    folder = folder_of(shape, has_words=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    conversation = write(Writer(tokenizer, scale=1 / 4))
    least = conversation.least(tokenizer)
    assert 0.95 * least <= prefilled(conversation, start) <= 1.1 * least


@on_each_shape
@on_each_backend
def test_replies_are_right_after_a_rollback_an_eviction_and_a_restart(folder_of, shape, backend):
    reference = Reference(folder := folder_of(shape))
    config = {"models": {"m": settings(folder, backend, cache_tokens=1024, max_sequences=4)}}
    first, other = tokens(0, 400), tokens(1, 900)
    second = first + tokens(2, 200)
    beams = {"use_beam_search": True, "n": 3, "temperature": 0}
    with running(config) as client:
        assert cached_in_a_right_reply(client, reference, first) == 0
        assert cached_in_a_right_reply(client, reference, second, n=3) >= 399
        assert cached_in_a_right_reply(client, reference, first + tokens(3, 9), **beams) >= 399
        assert cached_in_a_right_reply(client, reference, other) == 0
        assert cached_in_a_right_reply(client, reference, second + tokens(4, 9), **beams) >= 599
    with running(config) as client:
        assert cached_in_a_right_reply(client, reference, other + tokens(5, 9), n=3) >= 899
        assert cached_in_a_right_reply(client, reference, second[:450] + tokens(6, 9)) >= 399


@on_each_shape
@on_each_backend
def test_each_passes_the_conformance_suite(folder_of, shape, backend):
    report = check(**settings(folder_of(shape), backend, cache_tokens=1024, max_sequences=4))
    assert report
    passed = {result.name for result in report.results if result.outcome == "pass"}
    assert "a restored sequence equals a recomputation" in passed
    rolls_back = shape == "hybrid" or (shape, backend) == ("windowed", "llama_cpp")
    assert ("a checkpoint rolls back, also after a restore" in passed) == rolls_back


@pytest.mark.parametrize("cache_tokens", [640, 8192])
def test_forks_that_outgrow_their_windows_fit_the_windows_cache(folder_of, cache_tokens):
    """llama.cpp never reuses a cell that two sequences share, and these share nearly all."""
    reference = Reference(folder := folder_of("windowed"))
    options = {"cache_tokens": cache_tokens, "max_sequences": 6, "batch_tokens": 16}
    prompt, long = tokens(0, cache_tokens // 4), {"max_tokens": min(cache_tokens // 8, 300)}
    beams = {"use_beam_search": True, "n": 3, "temperature": 0}
    requests = [(prompt, {"n": 3}), (prompt + tokens(1, 9), beams), (prompt[:-9], {})] * 2
    with (
        running({"models": {"m": settings(folder, "llama_cpp", **options)}}) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        ask = cached_in_a_right_reply
        cached = pool.map(lambda it: ask(client, reference, it[0], **long, **it[1]), requests)
        assert sum(cached) > 2 * len(prompt)


def test_a_windowed_model_keeps_its_drafts(folder_of):
    model = settings(folder_of("windowed"), "llama_cpp", max_sequences=4, cache_tokens=2048)
    body = {"messages": user("lamp " * WINDOW), "temperature": 0, "max_tokens": 300}
    body |= {"logit_bias": LETTERS, "prompt_lookup": False}
    with running({"models": {"m": model}}) as client:
        plain = client.choice(**body)["message"]["reasoning_content"]
        guess = "".join(plain[at : at + 25] + "?" for at in range(0, 300, 25))
        reply = client.reply(**body, prediction={"type": "content", "content": guess})
    assert reply["choices"][0]["message"]["reasoning_content"] == plain
    details = reply["usage"]["completion_tokens_details"]
    assert details["accepted_prediction_tokens"] > 100
    assert details["rejected_prediction_tokens"] > 0


@pytest.mark.parametrize(
    ("shape", "backend"), [("plain", "llama_cpp"), ("windowed", "torch"), ("hybrid", "torch")]
)
def test_an_adapter_has_its_own_entries_until_its_weights_change(
    folder_of, tmp_path, shape, backend
):
    def train(seed):
        torch.manual_seed(seed)
        tuned = Reference(folder)
        lora = peft.LoraConfig(init_lora_weights=False, target_modules=["v_proj", "up_proj"])
        (model := peft.get_peft_model(tuned.model, lora)).save_pretrained(tmp_path)
        tuned.model = model.merge_and_unload().requires_grad_(False)
        return tuned

    base, prompt = Reference(folder := folder_of(shape)), tokens(0, 300)
    model = settings(folder, backend, cache_tokens=1024) | {"adapters": {"tuned": str(tmp_path)}}
    tuned = train(0)
    with running({"models": {"m": model}}) as client:
        assert cached_in_a_right_reply(client, tuned, prompt, model="tuned") == 0
    with running({"models": {"m": model}}) as client:
        assert cached_in_a_right_reply(client, base, prompt, model="m") == 0
        assert cached_in_a_right_reply(client, tuned, prompt, model="tuned") == 299
    tuned = train(1)
    with running({"models": {"m": model}}) as client:
        assert cached_in_a_right_reply(client, tuned, prompt, model="tuned") == 0


@on_each_backend
def test_other_weights_in_the_same_place_are_a_miss(tmp_path, backend):
    prompt = tokens(0, 200)
    for spread in (0.2, 0.1):
        save_shape(tmp_path, byte_tokenizer(), "plain", window=None, initializer_range=spread)
        with running({"models": {"m": float32(tmp_path, backend, cache_tokens=512)}}) as client:
            assert cached_in_a_right_reply(client, Reference(tmp_path), prompt) == 0

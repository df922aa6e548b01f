"""The Python API."""

import asyncio
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import pytest
import torch

from gateway import GatewayError, GenerationConfig, Pipeline, RequestError, StartupError
from gateway.testing.scripted import END
from tests.support.agents import LAMP
from tests.support.engines import standing_in
from tests.support.gguf_files import as_gguf
from tests.support.reference import Reference
from tests.support.server import BACKENDS, float32, user, wait_until

GREEDY = GenerationConfig(do_sample=False, max_length=60)
LETTERS = {"logit_bias": dict.fromkeys(range(97, 123), 50)}


@pytest.fixture(scope="module", params=BACKENDS)
def pipeline(request, toy):
    with Pipeline(**float32(toy(), request.param)) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def expected(toy):
    return Reference(toy())


def token_by_token(pipeline, ids, config):
    ids = list(ids)
    pipeline.model.reset_n_past()
    while ids[-1] != pipeline.model.config.eos_token_id and len(ids) < config.max_length:
        ids.append(pipeline.model.generate_next_token(ids, config))
    return ids


def test_the_configs_fields_are_chatllms():
    assert astuple(GenerationConfig()) == (None, None, True, 0, 0.7, 0.95, 0)
    with pytest.raises(AttributeError):
        GenerationConfig().temprature = 1


def test_a_loop_equals_generate_and_transformers(pipeline, expected):
    ids = pipeline.tokenizer.encode("Hello, <s>é")
    assert ids == expected.tokenizer.encode("Hello, <s>é")
    assert pipeline.tokenizer.decode(torch.tensor(ids)) == "Hello, é"
    tokens = expected.greedy(ids, 60 - len(ids))
    assert token_by_token(pipeline, ids, GREEDY) == ids + tokens
    output = pipeline.generate("Hello, <s>é", GREEDY)
    assert (output, output.token_ids) == (expected.decode(tokens), tokens)
    assert pipeline.generate(prompt_embeds=expected.embed(ids), config=GREEDY).token_ids == tokens


def test_one_token_follows_the_last_call_until_a_reset(pipeline, expected):
    model = pipeline.model
    first = model.generate_next_token([5, 6, 7], GREEDY)
    assert [first, model.generate_next_token([first], GREEDY)] == expected.greedy([5, 6, 7], 2)
    model.reset_n_past()
    assert [model.generate_next_token([first], GREEDY)] == expected.greedy([first], 1)


def test_the_models_config_has_the_checkpoints_sizes_and_tokens(pipeline):
    sizes = 259, 64, 96, 2, 4, 2, 1024
    assert astuple(pipeline.model.config) == (*sizes, 1e4, 1, None, 256, END, None, None, {END})


def test_a_history_is_texts_in_turn_or_messages(pipeline, expected):
    messages = [*user("a"), {"role": "assistant", "content": "b"}, *user("c")]
    ids = expected.chat_ids(messages)
    for history in (["a", "b", "c"], messages):
        assert pipeline.chat(history, GREEDY).token_ids == expected.greedy(ids, 60 - len(ids))
    assert pipeline.chat("c", GREEDY) == pipeline.chat(["c"], GREEDY)
    assert pipeline.chat("c", GREEDY) == pipeline.chat(messages[-1], GREEDY)


def test_a_long_chat_forgets_its_oldest_turns_and_nothing_else(pipeline):
    config = GenerationConfig(70, 45, do_sample=False)
    system = {"role": "system", "content": "s"}
    history = [system, *user("old" * 9), {"role": "assistant", "content": "b"}, *user("c")]
    assert pipeline.chat(history, config) == pipeline.chat([system, *user("c")], config)
    with pytest.raises(RequestError, match="max_context_length is 45, and the prompt has 68"):
        pipeline.chat("c" * 50, config)


def test_the_plugins_fields_work_whole_and_streamed(pipeline):
    fields = {
        "use_beam_search": True,
        "n": 2,
        "guided_choice": ["north", "south"],
        "logprobs": True,
    }
    output = pipeline.chat("Where?", GenerationConfig(), **fields)
    assert sorted(output.choices) == ["north", "south"]
    assert output == output.choices[0]
    assert output.extra["beam_score"] >= output.choices[1].extra["beam_score"]
    assert "".join(each["token"] for each in output.extra["logprobs"]["content"]) == output
    pieces = list(pipeline.chat("Where?", stream=True, **fields))
    for choice in output.choices:
        assert "".join(each for each in pieces if each.choice == choice.choice) == choice


def test_the_config_sets_the_sampling_and_keywords_override_it(pipeline):
    def sample(config, **fields):
        return pipeline.generate("Go", config, seed=1, max_tokens=20, **LETTERS, **fields)

    config = GenerationConfig(top_k=9)
    assert sample(config) == sample(None, top_k=9, top_p=0.7, temperature=0.95) != sample(GREEDY)
    assert sample(config, temperature=0) == sample(GREEDY, temperature=None)
    assert len(pipeline.generate("Go", **LETTERS)) == 1024 - 2


@pytest.mark.parametrize(
    ("call", "param"),
    [
        (lambda it: it.generate("Go", temprature=1), "temprature"),
        (lambda it: it.generate("Go", GenerationConfig(top_p=2)), "top_p"),
        (lambda it: it.generate("Go", GenerationConfig(max_length=2)), "max_length"),
        (lambda it: it.generate("Go", GenerationConfig(num_threads=3)), "num_threads"),
        (lambda it: it.generate("Go", {"top_k": 1}), "config"),
        (lambda it: it.generate([999]), "prompt"),
        (lambda it: it.chat([]), "messages"),
        (lambda it: it.tokenizer.decode([999]), "ids"),
        (lambda it: it.model.generate_next_token("Go"), "ids"),
        (lambda it: it.model.generate_next_token([1] * 60, GREEDY), "max_length"),
    ],
    ids=range(10),
)
def test_a_mistake_is_named(pipeline, call, param):
    with pytest.raises(RequestError) as caught:
        call(pipeline)
    assert caught.value.param == param


def test_it_works_from_threads_and_inside_a_running_loop(pipeline):
    async def as_in_a_notebook():
        return pipeline.generate("Go", GREEDY)

    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda _: pipeline.generate("Go", GREEDY), range(4)))
    assert texts == [asyncio.run(as_in_a_notebook())] * 4


def test_a_stream_that_is_dropped_is_cancelled(pipeline):
    stream = pipeline.generate("Go", stream=True, n=128, ignore_eos=True)
    next(stream)
    assert pipeline._model.load == 1
    del stream
    wait_until(lambda: not pipeline._model.load, 5)


def test_closing_or_dropping_it_ends_its_streams_and_its_threads(toy):
    def threads():
        return {each for each in threading.enumerate() if each.name.startswith("gateway")}

    before = threads()
    with Pipeline(toy(), backend="llama_cpp", plugins={"echo": False}) as pipeline:
        with pytest.raises(RequestError, match="echo"):
            pipeline.generate("Go", echo=True)
        stream = pipeline.generate("Go", stream=True, n=128, ignore_eos=True)
        next(stream)
    for call in (lambda: list(stream), lambda: pipeline.chat("Hi")):
        with pytest.raises(GatewayError, match="closed"):
            call()
    pipeline.close()
    assert threads() <= before
    assert Pipeline(toy(), backend="llama_cpp").generate("Go", max_tokens=1).token_ids
    gc.collect()
    assert threads() <= before


def test_it_can_be_collected_on_its_own_thread(toy):
    kept = [Pipeline(toy(), backend="llama_cpp")]
    loop = kept[0]._host._loop
    loop.call_soon_threadsafe(kept.clear)
    wait_until(loop.is_closed)


def test_a_script_that_never_closes_it_and_forks_or_leaves_a_thread_exits_in_silence(toy):
    code = (
        "import gateway, sys; it = gateway.Pipeline(sys.argv[1], backend='llama_cpp');"
        "left = it.generate('Go', stream=True, n=99, guided_regex='a{900}'); next(left);"
        "import os, threading; os.fork() or sys.exit(); os.wait();"
        "ask = lambda: print(it.generate('Go', logit_bias={97: 100}, max_tokens=1));"
        "threading.Thread(target=lambda: threading.main_thread().join() or ask()).start()"
    )
    with Pipeline(toy(), backend="llama_cpp"):  # Converting would print its progress.
        done = subprocess.run(
            [sys.executable, "-Wignore::DeprecationWarning", "-c", code, toy()],
            capture_output=True,
            text=True,
        )
    assert (done.returncode, done.stdout, done.stderr) == (0, "a\n", "")


@pytest.mark.parametrize("backend", ["auto", *BACKENDS])
def test_a_chatllm_file_gets_advice(tmp_path, backend):
    (tmp_path / "quantized_16.bin").write_bytes(b"ggml" + bytes(99))
    with pytest.raises(StartupError, match=r"chatllm.*GGUF file, or its checkpoint on the hub"):
        Pipeline(tmp_path / "quantized_16.bin", backend=backend)


def test_minicpm_runs_from_its_gguf(toy):
    folder = toy("granite")
    with Pipeline(as_gguf(folder)) as pipeline:
        ids = token_by_token(pipeline, [5, 6], GREEDY)
        assert pipeline.model.config.scale_depth == 1.2
    assert ids[2:] == Reference(folder).greedy([5, 6], 58)


def test_a_loop_runs_on_the_other_backends(toy, expected, serve):
    config = GenerationConfig(8, do_sample=False)
    with standing_in(), Pipeline(toy(), backend="tensorrt_llm") as pipeline:
        assert token_by_token(pipeline, [5, 6], config)[2:] == expected.greedy([5, 6], 6)
    behind = serve()
    with Pipeline(f"{behind.url}/v1") as pipeline:
        token = pipeline.model.generate_next_token([5, 6], config)
        assert chr(token) == behind.text(prompt=[5, 6], temperature=0, max_tokens=1)
        with pytest.raises(RequestError, match="no tokenizer"):
            pipeline.tokenizer.encode("a")


def test_what_plugins_add_to_a_prompt_counts_towards_the_lengths(pipeline):
    with pytest.raises(RequestError, match="max_context_length is 45"):
        pipeline.chat("c", GenerationConfig(70, 45), tools=[LAMP])


def test_a_list_of_prompts_runs_past_the_queues_limit_and_keeps_its_order(toy):
    with Pipeline(toy(), max_requests=2, options={"quantization": "f32"}) as pipeline:
        prompts, usual = ["One", "Two", [84, 104], "Four", "Five"], {"max_tokens": 4, "seed": 1}
        assert pipeline.generate(prompts, **usual) == [
            pipeline.generate(it, **usual) for it in prompts
        ]
        chats = [["Hi"], ["Hi", "Yes?", "Hm"]]
        assert pipeline.chat(chats, **usual) == [pipeline.chat(it, **usual) for it in chats]
        with pytest.raises(RequestError, match=r"Item 1 of the list: .*no room"):
            pipeline.generate(["One", "a" * 2000], **usual)
        with pytest.raises(RequestError, match=r"Item 2 of the list: prompt: "):
            pipeline.generate(["One", "Two", ""], **usual)
        for ask in (pipeline.generate, pipeline.chat):
            with pytest.raises(RequestError, match="not valid UTF-8"):
                ask(b"caf\xe9".decode(errors="surrogateescape"), **usual)


def test_a_config_with_no_limits_forgets_no_turn(pipeline):
    turns = ["I am Ann.", *["Some more words, so that there are many in all."] * 10]
    config, asked = GenerationConfig(do_sample=False), {"max_tokens": 1, "logprobs": True}
    whole = pipeline.chat(turns, temperature=0, **asked).extra["logprobs"]["content"][0]["logprob"]
    for limit, is_whole in (None, True), (512, False):
        config.max_context_length = limit
        [scored] = pipeline.chat(turns, config, **asked).extra["logprobs"]["content"]
        assert (scored["logprob"] == pytest.approx(whole, abs=1e-4)) == is_whole

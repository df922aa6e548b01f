"""The library's known traps. The backend falls into none."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from tests.support.agents import THINKER
from tests.support.checkpoints import byte_tokenizer, declared_as, save_checkpoint
from tests.support.engines import on_tensorrt, standing_in
from tests.support.pages import ROOT
from tests.support.server import user, wait_until
from tests.support.tensorrt_names import NAMES, names_in_the_package

GREEDY = {"prompt": "Go", "temperature": 0, "max_tokens": 8, "ignore_eos": True}


def statuses_together(client, *bodies):
    client.llm.awake.clear()
    with ThreadPoolExecutor(len(bodies)) as pool:
        responses = [pool.submit(client.post, body) for body in bodies]
        wait_until(lambda: len(client.llm.queued) == len(bodies))
        client.llm.awake.set()
    return {each.result().status_code for each in responses}


def test_a_request_for_logprobs_fails_no_other(toy):
    with on_tensorrt(toy()) as client:
        found = statuses_together(client, GREEDY, GREEDY | {"logprobs": 1})
    assert found == {200}


def test_chats_without_a_limit_do_not_reserve_the_whole_context(tmp_path):
    folder = save_checkpoint(tmp_path, byte_tokenizer(), max_position_embeddings=8192)
    chat = {"messages": user("Hi"), "stop_token_ids": list(range(128))}
    with on_tensorrt(folder, kv_cache_config={"max_tokens": 10_000}) as client:
        assert statuses_together(client, *[chat] * 4) == {200}
    assert max(map(len, client.llm.batches)) == 4


def test_a_format_on_a_thinking_model_is_one_request(toy):
    with on_tensorrt(toy(), settings={"chat_template": THINKER}) as client:
        client.reply(messages=user("Hi"), guided_regex="[a-z]{20}", max_tokens=9)
    assert len(client.llm.requests) == 1


def test_a_format_uses_our_own_masks(toy):
    with on_tensorrt(toy()) as client:
        assert client.text(prompt="Go", guided_choice=["north"]) == "north"
    assert not client.llm.args.guided_decoding_backend


def test_a_model_that_reuses_no_blocks_is_noticed(toy, caplog):
    with on_tensorrt(toy()):
        assert "reuses no cached blocks" not in caplog.text
    with on_tensorrt(toy("mamba")):
        assert "reuses no cached blocks" in caplog.text


def test_a_prompt_too_long_to_score_fails_no_other_request(tmp_path):
    folder = save_checkpoint(tmp_path, byte_tokenizer(), max_position_embeddings=4096)
    scoring = {"prompt": "a" * 2100, "echo": True, "logprobs": 0, "max_tokens": 0}
    with on_tensorrt(folder) as client, ThreadPoolExecutor() as pool:
        client.llm.spare_rows = 2048
        client.llm.awake.clear()
        responses = [pool.submit(client.post, body) for body in (GREEDY, scoring)]
        wait_until(lambda: len(client.llm.queued) + responses[1].done() == 2)
        client.llm.awake.set()
        found = [each.result().status_code for each in responses]
    assert found == [200, 400]


def test_the_tolerance_is_that_of_the_checkpoints_dtype(toy, tmp_path):
    with on_tensorrt(declared_as("bfloat16", toy(), tmp_path), dtype="float32") as client:
        assert client.gateway.models[0].generator.tolerance == 1.5


def test_a_later_release_of_the_library_starts(toy, monkeypatch):
    with standing_in():
        monkeypatch.setattr("tensorrt_llm.__version__", "1.4.0")
    with on_tensorrt(toy()) as client:
        assert client.text(**GREEDY)


def test_the_stand_in_has_just_the_names_in_the_table():
    with standing_in():
        assert names_in_the_package() == {kind: set(it.split()) for kind, it in NAMES.items()}


@pytest.mark.skipif(not find_spec("tensorrt_llm"), reason="TensorRT-LLM is not installed.")
def test_the_real_package_has_every_name_in_the_table():
    code = """from tests.support.tensorrt_names import *
for kind, names in names_in_the_package().items():
    assert not (missing := set(NAMES[kind].split()) - names), (kind, missing)"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)

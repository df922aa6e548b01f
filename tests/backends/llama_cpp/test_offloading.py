"""The plan for a GPU, against the sizes that llama.cpp itself reports on the CPU."""

import logging
import re

import pytest

from gateway_llama_cpp import devices, offloading
from gateway_llama_cpp.header import Header
from gateway_llama_cpp.layer_sizes import layers_of
from gateway_llama_cpp.offloading import MARGIN_BYTES, plan_offloading
from gateway_llama_cpp.options import Options
from tests.support.checkpoints import byte_tokenizer, save_checkpoint
from tests.support.gguf_files import as_gguf, convert, with_experts

WIDE = {"hidden_size": 256, "intermediate_size": 512, "max_position_embeddings": 8192}
SIZES = {"cache_tokens": 8192, "max_sequences": 4, "batch_tokens": 512, "kv_cache_type": "f16"}
STATES = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


def make(folder, kind):
    own = {"gemma3_text": {"sliding_window": 300}, "qwen3_5_text": STATES}.get(kind, {})
    saved = save_checkpoint(
        folder / "m", byte_tokenizer(), kind.replace("experts", "llama"), **WIDE, **own
    )
    if kind == "experts":
        return with_experts(convert(saved, quantization="f32"), folder / "experts.gguf")
    return convert(saved) if kind == "llama" else as_gguf(saved)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text", "mamba", "experts"])
def test_the_sizes_are_those_that_llama_cpp_allocates(load, tmp_path, caplog, kind):
    def reported(what, log):
        return 2**20 * sum(map(float, re.findall(rf"{what} buffer size = +([\d.]+) MiB", log)))

    caplog.set_level(logging.DEBUG, "gateway.llama_cpp")
    load(path := make(tmp_path, kind), **SIZES)
    layers, header = layers_of(Header.of(path), 8192, 4, 4, "f16"), Header.of(path)
    cache = reported("(?:KV|RS)", caplog.text.rpartition("constructing llama_context")[2])
    assert sum(it.cache for it in layers) == pytest.approx(cache, abs=0.015 * 2**20)
    # The input's embeddings stay on the host, and a tied output layer is a copy of them.
    on_host = header.tensor_bytes["token_embd.weight"] * ("output.weight" in header.tensor_bytes)
    weights = sum(it.weights + it.experts for it in layers) + on_host
    assert weights == pytest.approx(reported("model", caplog.text), abs=0.015 * 2**20)


def planner(monkeypatch, header):
    def plan(*rooms, **more):
        monkeypatch.setattr(devices, "free_memory", lambda _: [MARGIN_BYTES + it for it in rooms])
        found = plan_offloading(header, None, Options(**SIZES, **more))
        return found.layers, len(found.host_experts)

    return plan


def test_by_default_the_layers_that_fit_with_their_cache_are_offloaded(tmp_path, monkeypatch):
    plan = planner(monkeypatch, header := Header.of(make(tmp_path, "llama")))
    _, block, output = (it.weights + it.cache for it in layers_of(header, 8192, 4, 4, "f16"))
    assert [plan()[0], plan(-5)[0], plan(output)[0], plan(10**9)[0]] == [0, 0, 1, -1]
    assert [plan(output + block + more)[0] for more in (-1, 0)] == [1, 2]
    assert (plan(output + 8, block)[0], plan(10**9, 1, tensor_split=[1, 1])[0]) == (2, 0)


def test_experts_stay_on_the_host_before_a_layer_does(load, tmp_path, monkeypatch, caplog):
    plan = planner(monkeypatch, header := Header.of(path := make(tmp_path, "experts")))
    layers = layers_of(header, 8192, 4, 4, "f16")
    dense, experts = sum(it.weights + it.cache for it in layers), 4 * 3 * 256 * 512 * 4
    found = [plan(dense + more) for more in (2 * experts, experts, experts - 1, -1)]
    assert found == [(-1, 0), (3, 1), (3, 2), (2, 2)]
    plan(dense + experts)
    caplog.set_level(logging.DEBUG, "gateway.llama_cpp")
    load(path, **SIZES)
    moved = re.findall(r"tensor (\S+) .* buffer type overridden", caplog.text)
    assert sorted(moved) == [f"blk.0.ffn_{it}_exps.weight" for it in ("down", "gate", "up")]


def test_a_gpu_that_the_build_cannot_use_is_reported(monkeypatch, caplog):
    monkeypatch.setattr(offloading.shutil, "which", lambda name: name == "nvidia-smi")
    monkeypatch.setattr(devices, "free_memory", lambda _: [])
    plan_offloading(Header(), None, Options(gpu_layers=0))
    assert not caplog.text
    plan_offloading(Header(), None, Options())
    assert "CMAKE_ARGS=-DGGML_CUDA=on" in caplog.text


def gpt_oss_120b():
    sizes = {"token_embd.weight": 6 * 10**8, "output.weight": 6 * 10**8}
    for block in range(36):
        sizes |= {f"blk.{block}.attn_k.weight": 3 * 10**7, f"blk.{block}.ffn_up_exps.weight": 17e8}
    numbers = {"attention.head_count": [64], "attention.head_count_kv": [8]}
    return Header("gpt-oss", numbers=numbers | {"embedding_length": [4096]}, tensor_bytes=sizes)


@pytest.mark.parametrize("cards", [[24], [24, 24], [24, 12, 8]])
def test_each_gpu_is_filled_with_the_experts_of_its_own_layers(monkeypatch, cards):
    def on_gpus(others=0, **options):
        plan = plan_offloading(gpt_oss_120b(), None, Options(**options), others)
        return (36 - len(plan.host_experts)) * 1.7

    monkeypatch.setattr(devices, "free_memory", lambda _: [it * 10**9 for it in cards])
    room = sum(cards) - len(cards) * MARGIN_BYTES / 1e9 - 1.7 - 1.2  # The rest, and its cache.
    assert room - 1.7 * len(cards) < on_gpus() < room
    assert on_gpus(others=4 * 10**9) <= on_gpus() - 3.4
    assert on_gpus(expert_cache_bytes=10**10) < room - 10


def test_gemma_4s_windows_have_their_own_width_and_its_last_layers_no_cache():
    numbers = {"attention.head_count": [8], "attention.head_count_kv": [2]}
    numbers |= {f"attention.{it}_length": [512] for it in ("key", "value")}
    numbers |= {f"attention.{it}_length_swa": [256] for it in ("key", "value")}
    numbers |= {"attention.sliding_window": [512], "attention.shared_kv_layers": [2]}
    numbers["attention.sliding_window_pattern"] = [1, 0, 1, 0]
    tensors = {f"blk.{block}.attn_k.weight": 1 for block in range(4)}
    layers = layers_of(Header("gemma4", numbers=numbers, tensor_bytes=tensors), 8192, 1, 1, "f16")
    assert [it.cache for it in layers] == [1024 * 2 * 512 * 2, 8192 * 2 * 1024 * 2, 0, 0, 0]

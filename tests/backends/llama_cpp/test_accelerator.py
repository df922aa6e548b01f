"""The CPU kernels inside llama.cpp's graphs. Expected values are transformers', or llama.cpp's."""

import ctypes
import logging
import math
from dataclasses import replace
from functools import cache

import llama_cpp as llama
import numpy as np
import pytest

from gateway import Feed
from gateway.testing import check
from gateway.testing.serving import make_gateway
from gateway_kernels import formats, jit
from gateway_kernels.isa import PORTABLE, best_isa
from gateway_llama_cpp.accelerator import dispatch, ggml, timing
from gateway_llama_cpp.accelerator.timing import Times
from tests.support.checkpoints import byte_tokenizer, save_checkpoint
from tests.support.gguf_files import as_gguf, convert, with_experts
from tests.support.reference import SMOL, Reference, assert_reads_like

pytestmark = pytest.mark.skipif(best_isa() == PORTABLE, reason="they are off on this processor")
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
EVERY_KERNEL = {"Matmul", "PrefillAttention", "DecodeAttention"}
IDS = np.random.default_rng(0).integers(3, 250, 120).tolist()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    @cache
    def make(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        own = {"query_pre_attn_scalar": 64} if model_type == "gemma2" else {}
        return save_checkpoint(folder, byte_tokenizer(), model_type, **WIDE, **own)

    return make


@pytest.fixture
def chosen(monkeypatch):
    """The kernels that took a node. They win every timing."""
    kernels, choose = [], dispatch.Accelerator._choose

    def noting(self, node):
        kernels.extend(filter(None, [kernel := choose(self, node)]))
        return kernel

    monkeypatch.setattr(dispatch.Accelerator, "_choose", noting)
    monkeypatch.setattr(timing, "product_times", lambda *_: {1: Times(1, 2)})
    monkeypatch.setattr(timing, "attention_times", lambda _: dict.fromkeys(range(999), Times(1, 2)))
    return kernels


def kinds(kernels):
    return {type(each).__name__ for each in kernels}


def quantized(source, name):
    settings, target = llama.llama_model_quantize_default_params(), source.with_suffix(".q.gguf")
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{name}")
    assert not llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings))
    return target


def logits(runner):
    """A long feed, then two sequences unequally, then equally."""
    rows = runner.forward([Feed(0, 0, IDS[:60], 20)])
    rows += runner.forward([Feed(0, 60, IDS[60:63], 3), Feed(1, 0, IDS[70:], 5)])
    rows += runner.forward([Feed(0, 63, [7], 1), Feed(1, 50, [9], 1)])
    return np.stack([row.values for row in rows])


def test_f16_gives_transformers_results(load, wide, chosen):
    runner = load(wide("llama"), quantization="f16")
    assert_reads_like(runner, Reference(wide("llama")), 0.01, takes_rows=False)
    assert kinds(chosen) == EVERY_KERNEL


@pytest.mark.parametrize("model_type", ["gemma2", "qwen3_5_text"])
def test_a_windowed_and_a_hybrid_model_give_transformers_results(load, wide, chosen, model_type):
    runner = load(quantized(as_gguf(wide(model_type)), "F16"))
    assert_reads_like(runner, Reference(wide(model_type)), 0.03, takes_rows=False)
    assert kinds(chosen) == EVERY_KERNEL


@pytest.mark.parametrize("experts", [False, True])
def test_k_quants_agree_with_llama_cpps_own_kernels(load, wide, chosen, tmp_path, experts):
    source = convert(wide("llama"), quantization="f32")
    own = tmp_path / "model.gguf"
    with_experts(source, own) if experts else own.symlink_to(source)
    source = quantized(own, "Q4_K_M")
    theirs = logits(load(source, cpu_kernels=False))
    assert not chosen
    assert np.abs(logits(load(source)) - theirs).max() < 0.1 * theirs.std()
    products = {(it.format.name, it.has_experts) for it in chosen if hasattr(it, "format")}
    assert {("q4_K", experts), ("q6_K", experts)} <= products


def test_they_pass_the_conformance_suite(wide, chosen):
    options = {"quantization": "f16", "cache_tokens": 1024}
    report = check(source=str(wide("llama")), options=options, tolerance=0.02)
    assert {result.outcome for result in report.results} == {"pass"}
    assert kinds(chosen) == EVERY_KERNEL


def test_a_trained_model_is_as_exact_as_on_llama_cpp(load, reference, chosen):
    ids = reference.tokenizer.encode(" ".join(math.fsum.__doc__.split() + str.__doc__.split()))[:64]
    expected = reference.logprobs(ids)

    def divergence(**options):
        rows = load(SMOL, quantization="q8_0", **options).forward([Feed(0, 0, ids, len(ids))])
        found = np.stack([row.values for row in rows])
        found -= np.logaddexp.reduce(found, 1, keepdims=True)
        return (np.exp(expected) * (expected - found)).sum(1).mean()

    assert divergence() < divergence(cpu_kernels=False) + 0.003
    assert "Matmul" in kinds(chosen)


def test_what_they_do_not_handle_stays_with_llama_cpp(load, wide, chosen):
    logits(load(wide("llama"), quantization="f32", kv_cache_type="f16"))
    assert not chosen
    logits(load(wide("llama"), quantization="f16", kv_cache_type="q8_0"))
    assert kinds(chosen) == {"Matmul"}


def test_a_saved_state_depends_on_them(load, wide):
    on, off = (load(wide("llama"), quantization="f16", cpu_kernels=it) for it in (True, False))
    assert on.fingerprint != off.fingerprint


def test_a_kernel_that_cannot_be_made_leaves_its_node_to_llama_cpp(load, wide, monkeypatch, caplog):
    expected = logits(load(wide("llama"), quantization="f16", cpu_kernels=False))
    monkeypatch.setattr(dispatch.Accelerator, "_choose", lambda *_: 1 / 0)
    assert np.array_equal(logits(load(wide("llama"), quantization="f16")), expected)
    assert "No CPU kernel could be made" in caplog.text


def test_other_layouts_turn_them_off(load, wide, chosen, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(ggml, "CUSTOM", ggml.CUSTOM + 1)
    logits(load(wide("llama"), quantization="f16"))
    assert not chosen
    assert "The CPU kernels are off: this build" in caplog.text


@pytest.fixture
def fresh_timings(monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "WEIGHT_BYTES", 2**20)
    monkeypatch.setattr(timing, "_remembered", cache(timing._remembered.__wrapped__))
    monkeypatch.setattr(jit, "_path_for", lambda name: tmp_path / str(hash(name)))


def test_a_wrong_kernel_is_found_at_the_start(load, wide, fresh_timings, monkeypatch, caplog):
    right = formats.FORMATS["q8_0"]

    def decode(block):
        return (group._replace(words=group.words[::-1]) for group in right.decode(block))

    monkeypatch.setitem(formats.FORMATS, "q8_0", replace(right, decode=decode))
    runner = load(wide("llama"), quantization="q8_0")
    assert "The CPU kernel for q8_0 disagrees with llama.cpp" in caplog.text
    assert_reads_like(runner, Reference(wide("llama")), 0.15, takes_rows=False)


def test_timings_are_remembered(fresh_timings, monkeypatch):
    first = timing.product_times(ggml.F16, 1)
    assert all(0 < each.ours < math.inf for each in first.values())
    timing._remembered.cache_clear()
    monkeypatch.setattr(timing, "Comparison", None)
    assert timing.product_times(ggml.F16, 1) == first


def test_the_faster_side_is_chosen():
    times = {1: Times(2, 1), 2: Times(1, 2), 4: Times(3, 2), 8: Times(3, 4), 32: Times(5, 9)}
    assert dispatch.fewest_rows(times) == 8
    assert dispatch.fewest_rows({1: Times(1, 2), 8: Times(3, 2)}) == math.inf
    assert not dispatch.repacking_wins(times)
    assert not dispatch.repacking_wins({1: Times(1, 2, 0.9), 8: Times(2, 9, 4)})
    assert dispatch.repacking_wins({1: Times(math.inf, 2, 1), 8: Times(math.inf, 4, 5)})


def test_no_timing_changes_a_deterministic_model(wide, monkeypatch):
    model = {"source": str(wide("llama")), "options": {"quantization": "q4"}, "deterministic": True}
    found = []
    for times in Times(1, 2, 3), Times(3, 2, 1):
        every = dict.fromkeys(range(999), times)
        monkeypatch.setattr(timing, "product_times", lambda *_, every=every: every)
        monkeypatch.setattr(timing, "attention_times", lambda _, every=every: every)
        with make_gateway({"models": {"m": model}}, {}).models[0].plan.open() as (_, runner):
            found.append(logits(runner))
    assert np.array_equal(*found)

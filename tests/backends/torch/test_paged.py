"""The path for CUDA, on CPU tensors: Triton interprets the kernel, and a graph is a recording."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gateway import Feed, StartupError
from gateway_torch import graphs, kv_cache, selection
from gateway_torch.groups import Visibility
from gateway_torch.packed import PackedRunner
from tests.support.checkpoints import byte_tokenizer, save_checkpoint
from tests.support.reference import Reference
from tests.support.server import float32, running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is only for Linux.")

SMALL = {"max_sequences": 4, "batch_tokens": 8, "backend": "torch"}
WITH_GRAPHS = "with paged attention and CUDA graphs"


class Recording(TorchDispatchMode):
    """As a CUDA graph does, a replay runs the same operators on the same memory, with no Python."""

    def __init__(self, step=None):
        super().__init__()
        self.calls = []
        if step:
            with self:
                self.output = step()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        self.calls.append((operator, arguments, keywords or {}, result))
        return result

    def __call__(self):
        new = {}
        for operator, *given, recorded in self.calls:
            arguments, keywords = tree_map_only(torch.Tensor, lambda it: new.get(id(it), it), given)
            results = tree_leaves(operator(*arguments, **keywords))
            new.update(zip(map(id, tree_leaves(recorded)), results, strict=True))
        return self.output.copy_(new[id(self.output)])

    def outline(self):
        return [
            (operator, tree_map_only(torch.Tensor, lambda it: tuple(it.shape), rest))
            for operator, *rest in self.calls
        ]


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(selection, "PAGED_DEVICE", "cpu")
    monkeypatch.setattr(kv_cache, "free_bytes", lambda _: 2**24)
    monkeypatch.setattr(graphs, "capture", lambda steps, _: map(Recording, steps))
    monkeypatch.setattr(graphs, "SIZES", (2,))
    monkeypatch.setattr("gateway_torch.paged.MOST_SPLITS", 2)  # The interpreter is slow.


@pytest.mark.parametrize("seed", range(12))
def test_the_kernel_equals_torchs_attention(seed):
    from gateway_torch.paged_attention import paged_attention

    chance, _ = random.Random(seed), torch.manual_seed(seed)
    kv_heads, group, width = chance.choice([(1, 1, 16), (2, 3, 24), (2, 4, 160)])
    window, splits, tile = (
        chance.choice([None, 5, 70]),
        chance.choice([1, 3]),
        chance.choice([1, 4]),
    )
    dtype = chance.choice([torch.float32, torch.float16])
    cache = torch.full((600, kv_heads, 2 * width), torch.nan, dtype=dtype)
    table, tiles, queries, expected = torch.randperm(600).int().view(3, 200), [], [], []
    for sequence, length in enumerate((1, chance.randint(6, 64), chance.randint(65, 200))):
        count, first = min(chance.randint(1, 6), length), sum(map(len, queries))
        cache[table[sequence, :length]] = torch.randn(length, kv_heads, 2 * width, dtype=dtype)
        queries.append(torch.randn(count, kv_heads * group, width, dtype=dtype))
        starts = range(0, count, tile)
        tiles += [
            (sequence, first + at, min(tile, count - at), length - count + at) for at in starts
        ]
        key, value = cache[table[sequence, :length]].float().transpose(0, 1).chunk(2, -1)
        distance = torch.arange(length - count, length)[:, None] - torch.arange(length)
        mask = (distance >= 0) & (distance < (window or length))
        query = queries[-1].float().transpose(0, 1)
        output = scaled_dot_product_attention(query, key, value, mask, scale=0.2, enable_gqa=True)
        expected.append(output.transpose(0, 1))
    found = paged_attention(
        torch.cat(queries), cache, table, torch.tensor(tiles), tile, splits, 0.2, None, window, None
    )
    tolerance = 1e-5 if dtype == torch.float32 else 5e-3
    torch.testing.assert_close(found.float(), torch.cat(expected), atol=tolerance, rtol=0)


COMPILING = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from gateway_torch.paged_attention import constants, kernel, prefill_rows

for capability, width, is_prefill in ((90, 128, False), (90, 128, True), (89, 512, True)):
    tile_tokens = prefill_rows(width) // 4 if is_prefill else 1
    fixed = constants(32, 8, width, tile_tokens) | {"has_softcap": is_prefill}
    types = "*bf16 *bf16 *i32 *i64 *bf16 *fp32 fp32 fp32 i32 i32 i32".split()
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(fixed), strict=True))
    aligned = {(at,): [["tt.divisibility", 16]] for at in range(6)}  # As a launch finds them.
    source = ASTSource(kernel, signature, fixed, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_stages": 2})
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared < 99 * 1024, (width, compiled.metadata.shared)  # An sm_89's.
"""


def test_the_kernel_compiles_for_an_h100_and_with_wide_heads_for_a_small_gpu(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", COMPILING], env=env, check=True)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_oss"])
def test_passes_replayed_on_new_inputs_give_transformers_logits(load, toy, architecture):
    runner = load(toy(architecture), **SMALL)
    reference = Reference(toy(architecture), attn_implementation="eager")
    assert runner.way.startswith(WITH_GRAPHS if architecture != "gpt_oss" else "with paged")
    chance, texts, kept = random.Random(0), [[], [], []], []
    for step in range(8):
        if step % 3 == 2:
            source, target = chance.sample(range(3), 2)
            runner.release(target)
            runner.fork(source, target)
            texts[target] = texts[source][: len(texts[source]) // 2 + 1]
            runner.trim(target, len(texts[target]))
        feeds = []
        for sequence in chance.sample(range(3), chance.randint(1, 3) if step else 3):
            tokens = chance.choices(range(250), k=chance.choice([1, 1, 2]) if step else 18)
            feeds.append(Feed(sequence, len(texts[sequence]), tokens, chance.randint(0, 1)))
            texts[sequence] = texts[sequence] + tokens
        asked = [texts[feed.sequence] for feed in feeds if feed.logits]
        kept += zip(runner.forward(feeds), asked, strict=True)
    for row, text in kept:
        found = torch.tensor(row.values).log_softmax(0)
        assert np.allclose(found, reference.logprobs(text)[-1], atol=1e-3)


def test_a_decode_step_runs_no_layer_in_python_reads_no_value_and_has_fixed_shapes(load, toy):
    runner, called, outlines = load(toy(), **SMALL), [], []
    runner.forward([Feed(0, 0, [5] * 70, 0), Feed(1, 0, [6] * 3, 0)])
    runner._model.model.norm.register_forward_hook(lambda *_: called.append(1))
    for feeds in ([Feed(0, 70, [1], 1), Feed(2, 0, [2], 1)], [Feed(1, 3, [3, 4], 2)]):
        with torch.inference_mode(), graphs.WithoutReads():
            runner._logits(feeds)
        assert not called
        with torch.inference_mode(), Recording() as recording:
            runner._decode(runner._graph_rows[:2])
        outlines.append(recording.outline())
        called.clear()
    assert outlines[0] == outlines[1]


@pytest.mark.parametrize(
    "read", [int, bool, torch.nonzero, torch.where, lambda it: it[it > 0], torch.Tensor.item]
)
def test_each_way_to_read_a_value_is_caught_before_a_capture(read):
    with torch.inference_mode(), pytest.raises(NotImplementedError), graphs.WithoutReads():
        read(torch.ones(1, dtype=torch.long))


def test_seeded_choices_and_beams_equal_those_of_the_plain_path(toy, monkeypatch):
    def texts():
        model = float32(toy(), "torch", max_sequences=4, batch_tokens=8)
        with running({"models": {"m": model}}) as client:
            usual = {"prompt": "Go on, go on", "n": 2, "max_tokens": 4}
            return client.texts(**usual, seed=1), client.texts(**usual, use_beam_search=True)

    paged = texts()
    monkeypatch.setattr(selection, "PAGED_DEVICE", "cuda")
    assert paged == texts()


def test_a_model_that_reads_its_positions_runs_without_graphs(load, tmp_path, caplog):
    scaling = {"rope_type": "dynamic", "factor": 2.0}
    runner = load(save_checkpoint(tmp_path, byte_tokenizer(), rope_scaling=scaling), **SMALL)
    assert runner.way == "with paged attention"
    assert "without CUDA graphs, and so more slowly: its step reads a value" in caplog.text


def test_a_wrong_replay_or_a_wrong_kernel_is_not_used(load, toy, monkeypatch, caplog):
    monkeypatch.setattr(Recording, "__call__", lambda recording: recording.output)
    assert load(toy(), **SMALL).way == "with paged attention"
    monkeypatch.setattr("gateway_torch.paged.paged_attention", lambda queries, *_: queries)
    assert load(toy(), **SMALL).way == "in packed batches"
    assert "without paged attention, and so more slowly: the logits are wrong" in caplog.text


def test_attention_in_chunks_is_not_taken_for_a_sliding_window():
    from gateway_torch.paged import _require_causal

    chunked = Visibility(
        lambda _, __, query, key: (key <= query) & (key // 100 == query // 100), 100
    )
    with pytest.raises(NotImplementedError):
        _require_causal(chunked, 1024, torch.device("cpu"))


def test_the_cache_is_sized_from_free_memory_and_allocated_at_once(load, toy, monkeypatch):
    monkeypatch.setitem(sys.modules, "gateway_torch.paged", None)  # As if Triton were missing.
    for options, tokens in (
        ({}, 2**23 // 512),  # Two layers of two heads, with keys and values of 16 floats.
        ({"cache_memory_fraction": 0.75}, 3 * 2**22 // 512),
        ({"cache_memory_fraction": 0.01}, 8192),
        ({"max_sequences": 10}, 10 * 1024),
        ({"cache_tokens": 2000}, 2000),
    ):
        runner = load(toy(), backend="torch", **options)
        assert runner.capacity.tokens == tokens
        assert [len(layer) for layer in runner.cache.layers] == [tokens + 1] * 2


def test_a_pass_that_does_not_fit_stops_start_up(load, toy, monkeypatch):
    def call(runner, step, inputs, positions, kept, real=PackedRunner._call):
        if len(positions) > 200:
            raise torch.OutOfMemoryError
        return real(runner, step, inputs, positions, kept)

    monkeypatch.setattr(PackedRunner, "_call", call)
    with pytest.raises(StartupError, match="batch_tokens: a pass does not fit"):
        load(toy(), backend="torch")


def test_a_cache_that_does_not_fit_stops_start_up(load, toy, monkeypatch):
    def layer(cache, like, real=kv_cache.KvCache._layer):
        if cache.spare > 10**6:
            raise torch.OutOfMemoryError
        return real(cache, like)

    monkeypatch.setattr(kv_cache.KvCache, "_layer", layer)
    with pytest.raises(StartupError, match=r"cache_tokens: there is no room .* 1\.0 GB"):
        load(toy(), **SMALL, cache_tokens=2 * 10**6)

"""The packed path's cache, and what a step computes."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gateway import Feed
from gateway_torch import attention, products
from gateway_torch.block_table import BlockTable
from tests.support.reference import Reference


@pytest.mark.parametrize("seed", range(10))
def test_kv_blocks_are_shared_only_by_forks_and_all_can_be_used(seed):
    chance, blocks, owners = random.Random(seed), BlockTable(50, 4), [[] for _ in range(4)]
    for _ in range(300):
        sequence, other = chance.sample(range(4), 2)
        free = 50 - len({id(owner) for each in owners for owner in each})
        length = chance.randint(0, len(owners[sequence]))
        if chance.random() < 0.5:
            count = chance.choice([min(1, free), free, chance.randint(0, free)])
            blocks.extend(sequence, count)
            owners[sequence] += [object() for _ in range(count)]
        else:
            blocks.trim(sequence, length)
            del owners[sequence][length:]
        if not owners[sequence]:
            blocks.fork(other, sequence)
            owners[sequence] = list(owners[other])
        pairs = {
            (id(owner), cell)
            for each, held in zip(owners, blocks.tables, strict=True)
            for owner, cell in zip(each, held, strict=True)
        }
        assert len(pairs) == len({owner for owner, _ in pairs}) == len({cell for _, cell in pairs})


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "gpt_oss"])
def test_long_sequences_are_read_where_they_lie(load, toy, monkeypatch, architecture):
    monkeypatch.setitem(attention.LONG_BYTES, "cpu", 2**15)
    runner = load(toy(architecture), backend="torch", batch_tokens=1024)
    reference = Reference(toy(architecture), attn_implementation="eager")
    chance = random.Random(0)
    stem = chance.choices(range(250), k=300)
    histories = [stem + chance.choices(range(250), k=count) for count in (200, 150, 3, 4)]
    runner.forward([Feed(0, 0, stem, 0)])
    for sequence in (1, 2, 3):
        runner.fork(0, sequence)
    runner.forward([Feed(index, 300, each[300:-1], 0) for index, each in enumerate(histories)])

    copied, select = [], torch.Tensor.index_select
    monkeypatch.setattr(
        torch.Tensor, "index_select", lambda *given: copied.append(len(given[2])) or select(*given)
    )
    steps = [Feed(index, len(each) - 1, each[-1:], 1) for index, each in enumerate(histories)]
    rows = runner.forward(steps)
    assert 0 < sum(copied) < 50
    for row, history in zip(rows, histories, strict=True):
        found = torch.tensor(row.values).log_softmax(0)
        assert np.allclose(found, reference.logprobs(history)[-1], atol=1e-3)


def test_a_ragged_batch_is_one_pass_with_logits_only_where_asked(load, toy):
    runner, shapes = load(toy(), backend="torch"), []
    for module in (runner._model.model.norm, runner._model.lm_head):
        module.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape[:2]))
    runner.forward([Feed(0, 0, [5] * 30, 0), Feed(1, 0, [6] * 9, 2), Feed(2, 0, [7], 1)])
    assert shapes == [(1, 40), (1, 3)]


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("shape", [(1, 0), (1, 1), (2, 3), (1, 40), ()])
def test_our_product_equals_torchs(threads, shape):
    layer, inputs = torch.nn.Linear(256, 300).requires_grad_(False), torch.randn(*shape, 256)
    found = products.PackedMatmul(layer, threads).choose(set(range(1, 33)), inputs)
    torch.testing.assert_close(found, layer(inputs))


@pytest.mark.parametrize("slow_at", [{1}, {4, 16}, {1, 4, 16}])
def test_our_product_is_used_only_for_the_rows_at_which_it_was_faster(monkeypatch, slow_at):
    clock, ours, real = SimpleNamespace(now=0), [], products.PackedMatmul.in_parts

    def in_parts(product, inputs):
        ours.append(inputs.shape[1])
        clock.now += 3 * (inputs.shape[1] in slow_at)
        return real(product, inputs)

    def by_torch(_, inputs):
        clock.now += 2

    monkeypatch.setattr(products, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(products.PackedMatmul, "in_parts", in_parts)
    monkeypatch.setattr(products.PackedMatmul, "by_torch", by_torch)
    products.speed_up_products(layer := torch.nn.Linear(256, 300), torch.get_num_threads())
    ours.clear()
    for rows in (1, 4, 16, 40):
        layer(torch.ones(1, rows, 256))
    assert set(ours) == {1, 4, 16} - slow_at

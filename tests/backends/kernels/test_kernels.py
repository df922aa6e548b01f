"""Each kernel against numpy in float64, with weights that the `gguf` package decodes."""

import threading
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from gateway_kernels import jit
from gateway_kernels.calls import on_this_thread, run
from gateway_kernels.decode_attention import DecodeAttention
from gateway_kernels.formats import FORMATS
from gateway_kernels.isa import ISAS, PORTABLE, best_isa, supported_isas
from gateway_kernels.matmul import Matmul
from gateway_kernels.prefill_attention import PrefillAttention

# An instruction set that this processor lacks keeps its layout, with plain arithmetic.
EVERY_ISA = [isa if isa in supported_isas() else replace(isa, features=()) for isa in ISAS]
FLOATS_AT = {"q4_1": (0, 2), "q5_1": (0, 2), "q4_K": (0, 2), "q5_K": (0, 2), "q2_K": (80, 82)}
FLOATS_AT |= {"q3_K": (108,), "q6_K": (208,)}


def three_threads(function, argument, threads):
    team = [threading.Thread(target=on_this_thread, args=(function, argument, 1)) for _ in range(3)]
    for each in team:
        each.start()
    for each in team:
        each.join()


def random_weights(random, name, *shape):
    """Random bytes with sane scales, and their values."""
    form, kind = FORMATS[name], GGMLQuantizationType[name.upper()]
    if form.bits == 16:
        stored = quants.quantize(random.normal(size=shape).astype(np.float32), kind).view(np.uint8)
    else:
        count = np.prod(shape) // form.block_values
        blocks = random.integers(0, 256, (count, form.block_bytes), np.uint8)
        if name == "mxfp4":
            blocks[:, 0] = random.integers(120, 128, count)
        else:
            for at in FLOATS_AT.get(name, (0,)):
                blocks[:, at : at + 2] = random.normal(size=(count, 1)).astype("f2").view(np.uint8)
        stored = blocks.reshape(*shape[:-1], -1)
    return stored, quants.dequantize(stored, kind).astype(np.float64)


def exact_inputs(random, form, *shape):
    """Integers that survive rounding to a byte: each block has a 127, and a scale of its own."""
    blocks = random.integers(-127, 128, (np.prod(shape) // form.block_values, form.block_values))
    blocks[:, 5] = 127
    return (blocks * random.uniform(0.1, 3, (len(blocks), 1))).reshape(shape).astype(np.float32)


def multiply(isa, name, stored, inputs):
    out = np.full((len(inputs), len(stored)), np.nan, np.float32)
    run(Matmul(isa, FORMATS[name]), [out, stored, inputs], 3, three_threads)
    return out


def error(out, expected):
    return np.abs(out - expected).max() / np.abs(expected).max()


def check_products(isa, name):
    random, form = np.random.default_rng(1), FORMATS[name]
    for rows in (*range(1, 8), 259):
        columns = form.block_values * int(random.integers(1, 800 // form.block_values))
        stored, weights = random_weights(random, name, int(random.integers(32, 150)), columns)
        inputs = exact_inputs(random, form, rows, columns)
        limit = 4e-4 if form.bits == 16 else 8e-5 if form.bits == 8 else 4e-6
        assert error(multiply(isa, name, stored, inputs), inputs @ weights.T) < limit


@pytest.mark.parametrize("name", FORMATS)
def test_a_product_in_each_format(name):
    check_products(best_isa(), name)


@pytest.mark.parametrize("isa", EVERY_ISA, ids=lambda isa: isa.name)
@pytest.mark.parametrize("name", ["f16", "q8_0", "q6_K", "mxfp4"])
def test_a_product_on_each_instruction_set(isa, name):
    check_products(isa, name)


@pytest.mark.skipif(best_isa() == PORTABLE, reason="LLVM is set up for this kind of processor only")
@pytest.mark.parametrize("isa", ISAS[:-1], ids=lambda isa: isa.name)
def test_each_instruction_set_compiles_to_its_own_instructions(isa):
    code = jit.assembly_of(Matmul(isa, FORMATS["mxfp4"]))
    assert ("vpdpbusd" in code, "vpmaddubsw" in code) == (isa.has_vnni, not isa.has_vnni)
    assert ("zmm" in code) == (isa.lanes == 16)


@pytest.mark.parametrize("name", ["f16", "q8_0", "q5_K", "q6_K", "q4_K", "q5_1"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_integers_do_not_saturate(name, sign):
    stored, _ = random_weights(np.random.default_rng(2), name, 32, 256)
    blocks = stored.reshape(-1, FORMATS[name].block_bytes)
    blocks[:] = {"q8_0": 0x80, "f16": 0x3C}.get(name, 0xFF)
    for at in FLOATS_AT.get(name, (0,)):
        blocks[:, at : at + 2] = 0x3C
    weights = quants.dequantize(stored, GGMLQuantizationType[name.upper()]).astype(np.float64)
    inputs = np.full((2, 256), sign, np.float32)
    assert error(multiply(best_isa(), name, stored, inputs), inputs @ weights.T) < 1e-5


@pytest.mark.parametrize("name", ["f16", "q8_0", "q4_K"])
def test_an_input_that_is_not_finite_spoils_its_own_row_only(name):
    random = np.random.default_rng(3)
    stored, weights = random_weights(random, name, 40, 512)
    inputs = exact_inputs(random, FORMATS[name], 4, 512)
    inputs[0, 300], inputs[1, 7], inputs[2] = np.nan, np.inf, 0
    out = multiply(best_isa(), name, stored, inputs)
    assert not np.isfinite(out[:2]).any()
    assert not out[2].any()
    assert error(out[3], weights @ inputs[3]) < 4e-4


@pytest.mark.parametrize(("tokens", "shared"), [(1, True), (9, False), (700, True)])
def test_each_slot_has_its_own_expert(tokens, shared):
    random, form = np.random.default_rng(4), FORMATS["q4_0"]
    stored, weights = random_weights(random, "q4_0", 5, 40, 288)
    inputs = exact_inputs(random, form, tokens, 1 if shared else 3, 288)
    ids = random.choice(np.int32([-1, 0, 1, 4]), (tokens, 8))[:, :3]
    ids[0, 0] = 2
    out = np.full((tokens, 3, 40), np.nan, np.float32)
    run(Matmul(best_isa(), form, has_experts=True), [out, stored, inputs, ids], 3, three_threads)
    expected = (weights[ids] @ inputs[..., None])[..., 0] * (ids >= 0)[..., None]
    assert error(out, expected) < 4e-6


def attention(kernel, queries, keys, values, mask, sinks, cells):
    keys, values = (each.astype(np.float64).repeat(kernel.group, 1) for each in (keys, values))
    if cells is not None:
        keys, values = (each[0][:, cells].swapaxes(0, 1) for each in (keys, values))
    scores = queries @ np.nan_to_num(keys).swapaxes(2, 3) * kernel.scale
    if kernel.softcap:
        scores = np.tanh(scores / kernel.softcap) * kernel.softcap
    weights = np.exp(scores + (0 if mask is None else mask))
    totals = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return (weights / np.maximum(totals, 1e-300) @ np.nan_to_num(values)).swapaxes(1, 2)


def check_attention(kernel, seed, sequences, tokens, positions):
    random, key_heads = np.random.default_rng(seed), 2
    heads = key_heads * kernel.group
    queries = random.normal(size=(sequences, tokens, heads, kernel.key_width)).astype("f4")
    shape = (1, positions + 9) if kernel.has_cells else (sequences, positions)
    keys, values = (
        random.normal(size=(*shape, key_heads, width)).astype("f2").swapaxes(1, 2)
        for width in (kernel.key_width, kernel.value_width)
    )
    mask = sinks = cells = None
    if kernel.has_mask:
        # Causal, with a window, a bias, a query that sees nothing, and a key that nobody sees.
        back = np.arange(positions - tokens, positions)[:, None] - np.arange(positions)
        mask = np.where((back >= 0) & (back < 200), 0, -np.inf) + (back == 3) * 1.5
        mask = np.tile(mask, (sequences, 1, 1, 1)).astype("f2")
        mask[0, 0, 1:2] = mask[..., -2] = -np.inf
    if kernel.has_sinks:
        sinks = random.normal(2, 2, heads).astype("f4")
    if kernel.has_cells:
        cells = np.int32([1 + random.permutation(positions + 8)[:positions] for _ in queries])
        cells[:, -2] = -1
        keys[:, :, 0] = values[:, :, 0] = np.nan
    elif kernel.has_mask:
        values[:, :, -2] = np.nan
    arrays = [queries.swapaxes(1, 2), keys, values, mask, sinks, cells]
    out = np.full((sequences, tokens, heads, kernel.value_width), np.nan, np.float32)
    run(kernel, [out, *arrays], 3, three_threads)
    assert error(out, attention(kernel, *arrays)) < 1e-5

    if kernel.has_mask and not kernel.has_cells:
        values[-1, 0, -1, 3] = np.inf  # Only the last token sees it.
        run(kernel, [out, *arrays], 3, three_threads)
        assert not np.isfinite(out[-1, -1, 0]).all()
        assert np.isfinite(out[:, :-1]).all()


VARIANTS = {
    "plain": {},
    "without a mask": {"has_mask": False, "group": 3},
    "grouped": {"group": 8, "has_cells": True, "key_width": 80, "value_width": 144},
    "sinks and a cap": {"group": 2, "has_sinks": True, "softcap": 2.0},
}


@pytest.mark.parametrize("kind", [PrefillAttention, DecodeAttention])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("isa", dict.fromkeys([best_isa(), EVERY_ISA[0]]), ids=lambda isa: isa.name)
def test_attention(kind, variant, isa):
    kernel = replace(kind(isa, 32, 32, 1, 0.3), **VARIANTS[variant])
    for seed, sizes in enumerate([(1, 1, 3), (2, 5, 64), (3, 1, 333), (1, 530, 601)]):
        check_attention(kernel, seed, *sizes)


def test_compiled_code_is_used_again_unless_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(jit, "_loaded", {})
    check_products(best_isa(), "q4_0")
    [file] = (tmp_path / "gateway" / "kernels-v1").iterdir()
    whole, written = file.read_bytes(), file.stat().st_ino

    jit._loaded.clear()
    check_products(best_isa(), "q4_0")
    assert file.stat().st_ino == written

    jit._loaded.clear()
    file.write_bytes(whole[:-100] + bytes(100))
    check_products(best_isa(), "q4_0")
    assert file.read_bytes() == whole

"""torch in q8_0, against transformers in float32."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, quants

from gateway import StartupError
from gateway.testing import check
from gateway_torch import checkpoint, quantization
from tests.support.checkpoints import byte_tokenizer, save_checkpoint
from tests.support.reference import SMOL, Reference, assert_reads_like
from tests.support.server import running

WIDE = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}
Q8 = {"backend": "torch", "quantization": "q8_0"}
PACKED = "in packed batches"


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_weight_is_rounded_as_gguf_does_and_can_be_used_directly(is_transposed):
    rows = torch.randn(300, 64, generator=torch.Generator().manual_seed(0))
    rows[3] = 0
    weight = quantization.QuantizedWeight(
        rows.T if is_transposed else rows, is_transposed=is_transposed
    )
    kind = GGMLQuantizationType.Q8_0
    expected = quants.dequantize(quants.quantize(rows.numpy(), kind), kind)
    assert np.allclose((weight.T if is_transposed else weight * 1).numpy(), expected, atol=1e-6)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss", "gpt2", "mamba"])
def test_an_architecture_keeps_its_results(load, tmp_path, model_type):
    folder = save_checkpoint(tmp_path, byte_tokenizer(), model_type, **WIDE)
    runner = load(folder, **Q8)
    assert quantization.quantized_bytes(runner._model)
    assert (runner.way == PACKED) == (model_type != "mamba")
    assert_reads_like(runner, Reference(folder), 0.2, takes_rows=False)


def test_it_passes_the_conformance_suite(tmp_path):
    folder = save_checkpoint(tmp_path, byte_tokenizer(), **WIDE)
    options = {"quantization": "q8_0", "cache_tokens": 1024}
    report = check(source=str(folder), backend="torch", options=options, tolerance=0.1)
    assert {result.outcome for result in report.results} == {"pass"}


def test_a_trained_model_is_never_in_float32(load, reference, monkeypatch):
    loaded_as = []
    monkeypatch.setattr(
        checkpoint, "quantize", lambda it: (loaded_as.append(it.dtype), quantization.quantize(it))
    )
    runner = load(SMOL, **Q8)
    assert (loaded_as, runner.way) == ([torch.bfloat16], PACKED)
    assert 1.3e8 < runner.architecture["weight_bytes"] < reference.model.get_memory_footprint() / 2


@pytest.mark.parametrize(
    ("source", "path", "body", "key"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "embeddings", {"input": "A cat."}, "embedding"),
        (
            "cross-encoder/ms-marco-MiniLM-L6-v2",
            "rerank",
            {"query": "Who purrs?", "documents": ["Cats purr."]},
            "relevance_score",
        ),
    ],
)
def test_an_embedder_and_a_reranker(source, path, body, key):
    options = {"plain": {}, "q8": {"quantization": "q8_0"}}
    models = {n: {"source": source, "backend": "torch", "options": o} for n, o in options.items()}
    with running({"models": models}) as client:
        replies = [
            client.http.post(f"/v1/{path}", json=body | {"model": it}).json() for it in models
        ]
    plain, rounded = (np.array((it.get("data") or it["results"])[0][key]) for it in replies)
    assert 0 < np.abs(plain - rounded).max() < 0.02


def test_it_is_refused_beside_a_narrower_dtype(load, tiny):
    with pytest.raises(StartupError, match=r"quantization.*Leave `dtype` out"):
        load(tiny, **Q8, dtype="bfloat16")

"""Drafts on hybrid and recurrent models, and from an MTP head, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch

from gateway import Feed
from gateway.testing import check
from gateway_llama_cpp import mtp
from tests.support.checkpoints import byte_tokenizer, save_checkpoint
from tests.support.gguf_files import as_gguf, copy_without
from tests.support.plugins import plugin
from tests.support.reference import Reference
from tests.support.server import BACKENDS, running
from tests.support.shapes import head_for, make_predictable

PROMPTS = [[*b"The lamp is on"], [*b"One, two, three, and on we go"], [*b"Hi"]]
HEAD = head_for(64, 0.2)


def model_of(folder, backend):
    source = folder if backend == "torch" else as_gguf(folder)
    return {"source": str(source), "backend": backend}


def greedy(client, prompt, **fields):
    asked = {"temperature": 0, "max_tokens": 40, "ignore_eos": True, "return_token_ids": True}
    return client.choice(prompt=prompt, **asked, **fields)["token_ids"]


def expected_of(folder):
    model, texts = Reference(folder).model, [list(each) for each in PROMPTS]
    for ids in texts * 40:
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return [ids[-40:] for ids in texts]


def observer(usages):
    return plugin(gateway_finished=lambda outcome: usages.append(outcome.usage))


def require_right_and_drafted(config, expected, plugins=None, **fields):
    usages = []
    with running({"models": config}, {"seen": observer(usages), **(plugins or {})}) as client:
        assert [greedy(client, it, **fields) for it in PROMPTS] == expected
        with ThreadPoolExecutor() as threads:
            assert [*threads.map(lambda it: greedy(client, it, **fields), PROMPTS)] == expected
    assert (
        0 < sum(it.accepted_draft_tokens for it in usages) < sum(it.draft_tokens for it in usages)
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("architecture", ["qwen3_5_text", "mamba"])
def test_rejected_drafts_change_no_reply(toy, architecture, backend):
    expected = expected_of(folder := toy(architecture))

    def drafter(generation):
        whole = [*generation.prompt, *expected[PROMPTS.index([*generation.prompt])]]
        flawed = [ord("?") if at % 11 == 0 else token for at, token in enumerate(whole)]
        return lambda ids, count: flawed[len(ids) :][:count]

    model = model_of(folder, backend) | {"deterministic": architecture == "mamba"}
    require_right_and_drafted({"m": model}, expected, {"own": plugin(gateway_drafter=drafter)})


@pytest.fixture(scope="module")
def predictable(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predictable")
    save_checkpoint(folder, byte_tokenizer(), "qwen3_5_text", max_position_embeddings=1024)
    return make_predictable(folder, 300, 8)


def test_an_mtp_head_drafts_unasked_and_changes_no_reply(predictable):
    model = {"source": str(as_gguf(predictable, HEAD)), "options": {"max_sequences": 4}}
    require_right_and_drafted({"m": model}, expected_of(predictable), prompt_lookup=False)
    assert (report := check(**model)), report
    assert [it.outcome for it in report.results if "taken back" in it.name] == ["pass"]


@torch.inference_mode()
def heads_rows(model, ids, count, first=1):
    """For the last `count` tokens. The head's own output stands in for their hidden states."""
    body, projection = model.model, HEAD / 1000
    states = body(torch.tensor([ids[:-count]]), use_cache=False).last_hidden_state
    for end in range(len(ids) - count + 1, len(ids) + 1):
        parts = body.embed_tokens(torch.tensor([ids[first:end]])), states[:, first - 1 :]
        normed = [torch.nn.functional.rms_norm(it, [64], eps=1e-6) for it in parts]
        rows, positions = torch.cat(normed, -1) @ projection.T, torch.arange(first, end)
        angles = body.rotary_emb(rows, positions.expand(3, 1, -1))
        state = body.norm(body.layers[-1](rows, position_embeddings=angles))[:, -1:]
        states = torch.cat((states, state), 1)
        yield model.lm_head(state)[0, 0].numpy()


def test_the_heads_rows_are_those_of_its_layers_in_transformers(toy, load, monkeypatch):
    monkeypatch.setattr(mtp, "WINDOW", 20)
    monkeypatch.setattr(mtp, "SLACK", 8)
    runner, ids = load(as_gguf(toy("qwen3_5_text"), HEAD / 1000)), [*range(40, 100)]
    model = Reference(toy("qwen3_5_text")).model

    def require_right(sequence, length, first=1):
        feeds = (Feed(sequence, length, ids[length:][:count], 1) for count in (1, 2, 3))
        found = [runner.predict([feed])[0].values for feed in feeds]
        np.testing.assert_allclose(
            found, [*heads_rows(model, ids[: length + 3], 3, first)], atol=0.01
        )

    runner.forward([Feed(1, 0, [1, 2, 3], 0), Feed(0, 0, ids[:10], 1)])
    require_right(0, 10)
    runner.forward([Feed(0, 10, [*ids[10:12], 1, 2], 4)])
    runner.trim(0, 12)
    runner.fork(0, 2)
    require_right(0, 12)
    require_right(2, 12)
    runner.forward([Feed(2, 12, ids[12:50], 1)])
    require_right(2, 50, first=31)
    assert runner.predict([Feed(3, 0, [1], 1)]) == [None]


def test_a_file_that_has_lost_its_head_still_loads(toy, load, tmp_path):
    whole = as_gguf(toy("qwen3_5_text"), HEAD / 1000)
    copy_without(whole, tmp_path / "a.gguf", {"blk.2.nextn.eh_proj.weight"})
    assert not load(tmp_path / "a.gguf").capacity.has_draft_head
    assert not load(whole, mtp=False).capacity.has_draft_head


def test_torch_decodes_a_hybrids_sequences_in_one_call(toy, load):
    runner, calls = load(toy("qwen3_5_text"), backend="torch"), []
    model = Reference(toy("qwen3_5_text")).model
    runner.forward([Feed(at, 0, ids[:-1], 0) for at, ids in enumerate(PROMPTS)])
    runner._model.register_forward_hook(lambda *_: calls.append(1))
    rows = runner.forward([Feed(at, len(ids) - 1, ids[-1:], 1) for at, ids in enumerate(PROMPTS)])
    assert len(calls) == 1
    for row, ids in zip(rows, PROMPTS, strict=True):
        np.testing.assert_allclose(
            row.values, model(torch.tensor([ids])).logits[0, -1].detach(), atol=1e-3
        )


def test_a_head_in_a_file_of_its_own_is_found_and_gives_the_same_rows(toy, load, tmp_path):
    whole = as_gguf(toy("qwen3_5_text"), HEAD / 1000)
    names = {tensor.name for tensor in gguf.GGUFReader(whole).tensors}
    own = {name for name in names if name.startswith("blk.2.")}
    copy_without(whole, tmp_path / "toy-Q8_0.gguf", own)
    copy_without(whole, tmp_path / "mtp-toy-F16.gguf", {it for it in names if "blk" in it} - own)
    (tmp_path / "._toy-Q8_0.gguf").write_bytes(b"Finder")
    rows = []
    for runner in (load(whole), load(tmp_path)):
        runner.forward([Feed(0, 0, [*range(40, 50)], 1)])
        rows.append(runner.predict([Feed(0, 10, [50], 1)])[0].values)
    np.testing.assert_allclose(*rows, atol=1e-3)

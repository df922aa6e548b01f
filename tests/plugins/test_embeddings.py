"""/v1/embeddings, against a plain forward pass of transformers."""

import inspect
import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from openai.types import CreateEmbeddingResponse
from transformers import AutoModel, AutoTokenizer

from gateway import RequestError, StartupError
from gateway.testing import check
from gateway_common.own_ids import require_own_ids
from gateway_common.vocabulary import load_tokenizer
from tests.support import replies
from tests.support.engines import in_front_of, serving
from tests.support.reference import SMOL
from tests.support.server import BACKENDS, error_in, float32, running, user
from tests.support.upstream import answering, mock_upstream

MINILM, PATH = "sentence-transformers/all-MiniLM-L6-v2", "/v1/embeddings"
TEXTS = ["Hello", "Ünïcode café 東京 🦙\n", "The ferry left the harbour at six. " * 12, " "]


def states_of(source, texts):
    tokenizer, model = AutoTokenizer.from_pretrained(source), AutoModel.from_pretrained(source)
    with torch.inference_mode():
        inputs = (torch.tensor([tokenizer.encode(text)]) for text in texts)
        return [model(ids).last_hidden_state[0].numpy() for ids in inputs]


def unit(rows):
    return np.array(rows) / np.linalg.norm(rows, axis=1, keepdims=True)


def vectors(client, model="default", **fields):
    reply = client.sdk.embeddings.create(model=model, **fields)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data])


@pytest.fixture(scope="module")
def states():
    return states_of(MINILM, TEXTS)


@pytest.fixture(scope="module", params=BACKENDS)
def minilm(request):
    model = {"source": MINILM, "backend": request.param, "options": {"max_sequences": 3}}
    with serving(model) as client:
        yield client


def test_vectors_equal_the_models_own_here_and_through_a_gateway(minilm, states):
    expected = unit([each.mean(0) for each in states])
    found = vectors(minilm, input=TEXTS)
    assert (found * expected).sum(1).min() > 0.9999
    assert np.linalg.norm(found, axis=1) == pytest.approx(1, abs=1e-5)
    assert vectors(minilm, input=TEXTS, encoding_format="float") == pytest.approx(found)
    with in_front_of(f"{minilm.url}/v1") as front:
        assert vectors(front, input=TEXTS) == pytest.approx(found, abs=1e-6)
        assert "embedding model" in front.error(messages=user("Hi"))["message"]
    reply = replies.parse(
        minilm.http.post(PATH, json={"input": TEXTS}).text, CreateEmbeddingResponse
    )
    assert reply["usage"]["prompt_tokens"] == sum(map(len, states))
    assert vectors(minilm, input=TEXTS, dimensions=8) == pytest.approx(unit(found[:, :8]), abs=1e-5)


def test_a_text_can_be_cut_as_transformers_cuts_it(minilm):
    def ids(count):
        return AutoTokenizer.from_pretrained(MINILM).encode(text, truncation=True, max_length=count)

    def cut(count, input, client=minilm):
        return vectors(client, input=input, extra_body={"truncate_prompt_tokens": count})

    text = "The Ferry left at six. " * 80
    assert (cut(128, text) == vectors(minilm, input=ids(128))).all()
    assert (cut(-1, text * 2000) == vectors(minilm, input=ids(256))).all()
    assert (cut(128, "Hello") == vectors(minilm, input="Hello")).all()
    assert (cut(5, ids(128)) == vectors(minilm, input=ids(5))).all()
    with in_front_of(f"{minilm.url}/v1") as front:
        for client, count in (minilm, 2), (front, 128):
            response = client.http.post(PATH, json={"input": text, "truncate_prompt_tokens": count})
            assert error_in(response, 400)["param"] == "truncate_prompt_tokens"


def test_ids_are_used_as_they_are(minilm):
    ids = minilm.http.post("/tokenize", json={"prompt": "Hello"}).json()["tokens"]
    assert ids == AutoTokenizer.from_pretrained(MINILM).encode("Hello")
    assert (vectors(minilm, input=ids) == vectors(minilm, input="Hello")).all()
    assert len(vectors(minilm, input=[ids, ids])) == 2


def test_openais_ids_are_refused_by_any_other_model(minilm):
    def is_refused(client, ids=(9906, 1917)):  # "Hello world", as LangChain sends it.
        response = client.http.post(PATH, json={"input": [ids]})
        return response.status_code == 400 and "check_embedding_ctx_length=False" in response.text

    with in_front_of(f"{minilm.url}/v1") as front:
        assert (is_refused(minilm), is_refused(front)) == (True, True)
    usual = answering(200, {"data": [{"index": 0, "embedding": [3, 4]}]})
    for owner in ("vllm", "openai"):
        with mock_upstream(usual=usual, owner=owner) as mock, in_front_of(mock.url) as client:
            assert is_refused(client) == (not mock.seen) == (owner == "vllm")


def test_a_tokenizer_that_frames_no_text_knows_a_long_one_by_its_spelling():
    tokenizer, _ = load_tokenizer(SMOL, trust_remote_code=False)
    require_own_ids(own := tokenizer.read(TEXTS[2]), tokenizer, "input")
    foreign = AutoTokenizer.from_pretrained(MINILM).encode(inspect.getdoc(json))
    for ids in (own[:5], foreign):
        with pytest.raises(RequestError, match="another tokenizer"):
            require_own_ids(ids, tokenizer, "input")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": ""}, "input"),
        ({"input": []}, "input"),
        ({"input": ["a", ""]}, "input[1]"),
        ({"input": [[101, 102], [101, 30522, 102]]}, "input[1]"),
        ({"input": ["a", "a " * 255]}, "input[1]"),
        ({"input": "a", "dimensions": 385}, "dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
    ],
)
def test_bad_input_is_refused_by_name(minilm, fields, param):
    assert error_in(minilm.http.post(PATH, json=fields), 400)["param"] == param


def test_a_model_does_only_its_own_kind_of_work(minilm, serve):
    assert "Use /v1/embeddings" in minilm.error(prompt="Hi")["message"]
    error = error_in(serve().http.post(PATH, json={"input": "Hi"}), 400)
    assert (error["param"], "has no embeddings" in error["message"]) == ("model", True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_pooling_is_the_checkpoints_or_the_options(backend, minilm_folder, states, toy):
    (minilm_folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    models = {
        "own": float32(minilm_folder, backend),
        "told": float32(toy(), backend, pooling="last"),
    }
    with running({"models": models}) as client:
        expected = unit([each[0] for each in states])
        assert vectors(client, "own", input=TEXTS) == pytest.approx(expected, abs=1e-3)
        expected = unit([each[-1] for each in states_of(toy(), TEXTS)])
        assert vectors(client, "told", input=TEXTS) == pytest.approx(expected, abs=1e-3)
    assert [it.outcome for it in check(**models["told"]).results] == ["pass"]


@pytest.fixture
def minilm_folder(tmp_path):
    wanted = ["*.json", "model.safetensors"]
    return shutil.copytree(snapshot_download(MINILM, allow_patterns=wanted), tmp_path / "minilm")


def test_a_step_that_would_be_left_out_stops_start_up(minilm_folder, load):
    (minilm_folder / "1_Pooling/config.json").write_text('{"pooling_mode": "max"}')
    with pytest.raises(StartupError, match="the pooling max"):
        load(minilm_folder)
    (minilm_folder / "modules.json").write_text(json.dumps([{"type": "a.LSTM", "path": "2"}]))
    with pytest.raises(StartupError, match="module LSTM"):
        load(minilm_folder)


def test_a_servers_vectors_are_put_in_order_or_are_an_error():
    rows = [{"index": 1, "embedding": [0, 2]}, {"index": 0, "embedding": [3, 4]}]
    acts = answering(200, {"data": rows}), answering(200, {"data": rows[:1]})
    with mock_upstream(*acts) as upstream, in_front_of(upstream.url) as client:
        assert vectors(client, input=["a", "b"]) == pytest.approx(np.array([[0.6, 0.8], [0, 1]]))
        error_in(client.http.post(PATH, json={"input": ["a", "b"]}), 502)


def test_a_long_text_is_told_its_remedy_and_an_operator_may_choose_it():
    text = "The ferry left the harbour at six. " * 200
    with serving({"source": MINILM}) as client:
        error = error_in(client.http.post(PATH, json={"input": text}), 400)
        assert "truncate_prompt_tokens" in error["message"]
        cut = vectors(client, input=text, extra_body={"truncate_prompt_tokens": -1})
    with serving({"source": MINILM, "defaults": {"truncate_prompt_tokens": -1}}) as client:
        assert np.allclose(vectors(client, input=text), cut, atol=1e-4)

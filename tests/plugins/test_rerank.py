"""/v1/rerank, against transformers and through Cohere's client."""

import cohere
import pytest
import torch
import yaml
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from gateway import StartupError
from tests.support.engines import in_front_of
from tests.support.gguf_files import copy_without
from tests.support.pages import examples
from tests.support.server import BACKENDS, error_in, running

MARCO, PATH = "cross-encoder/ms-marco-MiniLM-L6-v2", "/v1/rerank"
QUERY = "When does the ferry leave?"
DOCUMENTS = [
    "Bees make honey.",
    "The ferry leaves the harbour at six every morning.",
    "Boats leave in the morning.",
    "A ferry is a boat, in Ünïcode or 東京. " * 9,
    "",
]


@pytest.fixture(scope="module")
def expected():
    tokenizer = AutoTokenizer.from_pretrained(MARCO)
    model = AutoModelForSequenceClassification.from_pretrained(MARCO).requires_grad_(False)

    def logits(documents, length=512):
        options = {"truncation": "only_second", "max_length": length, "return_tensors": "pt"}
        return model(
            **tokenizer([QUERY] * len(documents), documents, padding=True, **options)
        ).logits[:, 0]

    return logits


@pytest.fixture(scope="module", params=BACKENDS)
def client(request):
    """The server of the docs' example."""
    [config] = map(yaml.safe_load, examples("docs/embeddings.md", "yaml"))
    for model in config["models"].values():
        model["backend"] = request.param
    with running(config) as client:
        yield client


def post(client, **body):
    return client.http.post(PATH, json={"model": "marco", "query": QUERY, **body})


def logits(client, **body):
    results = post(client, **body).raise_for_status().json()["results"]
    scores = [it["relevance_score"] for it in sorted(results, key=lambda it: it["index"])]
    return torch.tensor(scores, dtype=torch.float64).logit().tolist()


def test_scores_are_those_of_transformers_here_and_through_a_gateway(client, expected):
    found = logits(client, documents=DOCUMENTS)
    assert found == pytest.approx(expected(DOCUMENTS).tolist(), abs=0.01)
    with in_front_of(f"{client.url}/v1", model="marco") as front:
        assert logits(front, model="m", documents=DOCUMENTS) == found
        assert (
            error_in(post(front, model="m", documents=["a"], truncate=True), 400)["param"]
            == "truncate"
        )


def test_coheres_clients_get_the_best_first(client):
    asked = {"model": "marco", "query": QUERY, "top_n": 2}
    first = cohere.Client("unused", base_url=client.url).rerank(
        documents=[{"text": it} for it in DOCUMENTS], **asked
    )
    second = cohere.ClientV2("unused", base_url=client.url).rerank(documents=DOCUMENTS, **asked)
    assert [it.document.text for it in first.results] == DOCUMENTS[1:3]
    assert [it.index for it in second.results] == [1, 2]


def test_a_long_document_is_refused_or_cut(client, expected):
    documents = ["A boat.", "The ferry leaves at six. " * 5000]
    assert error_in(post(client, documents=documents), 400)["param"] == "documents[1]"
    for cut, length in [
        ({"truncate": True}, 512),
        ({"truncate_prompt_tokens": 30}, 30),
        ({"max_tokens_per_doc": 21}, 30),
    ]:
        found = logits(client, documents=documents, **cut)
        assert found == pytest.approx(
            expected([it[:9999] for it in documents], length).tolist(), abs=0.01
        )
    second = cohere.ClientV2("unused", base_url=client.url)
    results = second.rerank(model="marco", query=QUERY, documents=documents).results
    scores = expected([it[:9999] for it in documents]).sigmoid().tolist()
    assert {it.index: it.relevance_score for it in results} == pytest.approx(
        dict(enumerate(scores)), abs=0.01
    )
    error = error_in(post(client, query=documents[1], documents=["a"], truncate=True), 400)
    assert error["param"] == "query"


def test_each_kind_of_model_says_what_it_is_for(client):
    assert (
        "does not rerank" in error_in(post(client, model="minilm", documents=["a"]), 400)["message"]
    )
    assert "/v1/rerank" in client.error(model="marco", prompt="Go")["message"]
    assert error_in(post(client, documents=["a"] * 2049), 400)["param"] == "documents"


def test_the_docs_embed_rerank_and_answer_in_a_schema(client, capsys):
    _, code = examples("docs/embeddings.md", "python")
    exec(code.replace("http://127.0.0.1:8000", client.url), {"__name__": "example"})
    assert capsys.readouterr().out == "The ferry leaves the harbour at 6.\nhour=6\n"


def test_a_file_without_its_pooler_is_refused(load, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load(MARCO)
    [converted] = tmp_path.rglob("*.gguf")
    copy_without(converted, path := tmp_path / "a.gguf", {"cls.weight", "cls.bias"})
    with pytest.raises(StartupError, match="lacks the reranker's pooler"):
        load(path)


def test_the_second_version_finds_an_answer_at_the_end_of_a_long_document(client):
    filler = "Bees make honey in the summer. " * 80
    asked = {"model": "marco", "query": QUERY, "documents": [filler, filler + DOCUMENTS[1]]}
    second = cohere.ClientV2("unused", base_url=client.url)
    reply = second.rerank(**asked)
    best, other = reply.results
    assert (best.index, best.relevance_score > 2 * other.relevance_score) == (1, True)
    assert reply.meta.billed_units.search_units == 1
    one, other = second.rerank(**asked, max_tokens_per_doc=550).results
    assert one.relevance_score == pytest.approx(other.relevance_score)

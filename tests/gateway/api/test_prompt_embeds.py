"""`prompt_embeds`."""

import base64
import io
import pickle
import random
import zipfile

import pytest
import torch

from gateway.api.tensors import read_embeddings
from gateway.testing import ScriptedRunner
from tests.support.server import text_of, user

FRANCE = [504, 3575, 282, 4649, 314]
GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": 0}


def saved(value):
    """As vLLM's clients send a tensor."""
    file = io.BytesIO()
    torch.save(value, file)
    return base64.b64encode(file.getvalue()).decode()


def scores(choice):
    return choice["logprobs"]["token_logprobs"]


def test_a_models_own_rows_equal_their_ids(smol, reference):
    expected, rows = smol.choice(prompt=FRANCE, **GREEDY), reference.embed(FRANCE)
    assert expected["text"].startswith(" Paris")
    for form in (rows.tolist(), saved(rows)):
        reply = smol.reply(prompt_embeds=form, **GREEDY)
        assert reply["choices"][0]["text"] == expected["text"]
        assert scores(reply["choices"][0]) == pytest.approx(scores(expected), abs=1e-3)
        assert reply["usage"]["prompt_tokens"] == 5
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 4
    stream = smol.sdk.completions.create(
        model=smol.model, prompt="", extra_body={"prompt_embeds": form}, stream=True, **GREEDY
    )
    assert "".join(chunk.choices[0].text for chunk in stream) == expected["text"]


def test_rows_that_are_no_tokens_equal_transformers_and_never_share_a_cache(smol, reference):
    torch.manual_seed(0)
    for _ in range(2):
        rows = reference.embed(FRANCE) + 0.05 * torch.randn(5, 576)
        with torch.no_grad():
            expected = reference.model(inputs_embeds=rows[None]).logits[0, -1].log_softmax(0).max()
        reply = smol.reply(prompt_embeds=saved(rows), repetition_penalty=2, **GREEDY)
        assert scores(reply["choices"][0])[0] == pytest.approx(expected.item(), abs=1e-3)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_a_wrong_width_is_refused_with_both_numbers(smol):
    error = smol.error(prompt_embeds=saved(torch.ones(5, 512)), stream=True)
    assert error["param"] == "prompt_embeds"
    assert "512" in error["message"]
    assert "576" in error["message"]


def test_the_largest_values_harm_no_other_request(smol):
    alone = smol.text(prompt="The lamp is", **GREEDY)
    beside = smol.texts(prompt_embeds=[[65504, -65504] * 288] * 3, prompt="The lamp is", **GREEDY)
    assert beside[1] == alone


def test_a_batch_of_embeddings_comes_before_the_prompts(serve):
    client = serve()
    first, second = (torch.tensor(client.runner.embed(text)) for text in (b"Go", b"Stop"))
    expected = client.texts(prompt=["Go", "Stop", "On"], seed=1, n=2)
    for batch in ([saved(first), saved(second[None])], [first.tolist(), second.tolist()]):
        request = {"prompt_embeds": batch, "prompt": "On", "seed": 1, "n": 2}
        assert client.texts(**request) == expected
        assert text_of(client.chunks(**request), 3) == expected[3]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_any_view_of_any_float_tensor_is_read(dtype):
    whole = torch.randn(300, 7).to(dtype)
    for view in (whole, whole.T, whole[5:280:3, 2:], torch.nn.Parameter(whole)):
        [prompt] = read_embeddings(saved(view))
        assert prompt.rows.tolist() == view.float().tolist()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([], "shape is [0]"),
        ([[]], "shape is [1, 0]"),
        ([1, 2], "should be [positions, 2]"),
        ([[1, 2], [3]], "all of one length"),
        ([["1", "2"]], "numbers"),
        ([[True, None]], "numbers"),
        ([[1, 10**400]], "numbers"),
        ([[1, 2], [3, 1e39]], "value 1 of row 1 is inf"),
        ([[1, 70000]], "within ±65504"),
        ([[1, 2]] * 8192, "8192 tokens"),
        ({"rows": 1}, "numbers"),
        ("", "torch.save"),
        ("not base64 é", "torch.save"),
        (saved(torch.empty(0, 2)), "shape is [0, 2]"),
        (saved(torch.ones(2, 3, 2)), "shape is [2, 3, 2]"),
        (saved(torch.tensor([[1, torch.nan]])), "value 1 of row 0 is nan"),
        (saved(torch.ones(3, 2, dtype=torch.long)), "floats"),
        (saved(torch.ones(3, 2).to_sparse()), "dense"),
        (saved(torch.ones(1, 2).expand(10**9, 2)), "dense"),
        (saved({"rows": torch.ones(3, 2)}), "one dense tensor"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_embeddings_are_a_400(serve, value, message):
    error = serve().error(prompt_embeds=value)
    assert error["param"] == "prompt_embeds"
    assert message in error["message"]


def test_a_pickle_is_never_run(serve, tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    client = serve()
    for value in (saved(Touch()), base64.b64encode(pickle.dumps(Touch())).decode()):
        assert client.error(prompt_embeds=value)["param"] == "prompt_embeds"
    assert not (tmp_path / "ran").exists()


def test_a_damaged_description_is_refused_or_stays_within_the_file():
    chance, refused = random.Random(0), 0
    original = zipfile.ZipFile(io.BytesIO(base64.b64decode(saved(torch.ones(3, 4)))))
    for _ in range(400):
        with zipfile.ZipFile(file := io.BytesIO(), "w") as damaged:
            for name in original.namelist():
                data = bytearray(original.read(name))
                if name.endswith("data.pkl"):
                    data[chance.randrange(len(data))] = chance.choice([0, 1, 2, 9, 75, 255])
                damaged.writestr(name, data)
        try:
            [prompt] = read_embeddings(base64.b64encode(file.getvalue()).decode())
        except ValueError:
            refused += 1
        else:
            assert (prompt.rows == 1).all()
    assert 0 < refused < 400


def test_what_cannot_go_with_embeddings_is_named(serve):
    rows = [[1, 2]]
    assert serve().error(prompt_embeds=rows, echo=True)["param"] == "echo"
    assert serve().error(prompt_embeds=rows, messages=user("Hi"))["param"] == "prompt_embeds"
    error = serve(ScriptedRunner(embedding_width=None)).error(prompt_embeds=rows)
    assert "only tokens" in error["message"]

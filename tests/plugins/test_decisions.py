"""/v1/decisions, through OpenAI's SDK."""

import re

import numpy as np
import pytest
from openai.types import Decision

from gateway import Pipeline
from gateway.testing import ScriptedRunner, babble
from tests.support.agents import OPENER
from tests.support.engines import in_front_of
from tests.support.lazy import torch
from tests.support.reference import SMOL
from tests.support.seeing import Seeing, data_url, letters
from tests.support.server import error_in, user

PATH = "/v1/decisions"
TRUE = {"type": "predicate", "name": "late", "instructions": "Is it late?"}


def choosing(*values):
    return {"type": "choice", "instructions": "Which?", "choices": [{"value": it} for it in values]}


def decide(client, input, *questions):
    reply = client.sdk.decisions.with_raw_response.create(
        model=client.model or "default", input=input, questions=questions
    )
    return Decision.model_validate_json(reply.text, strict=True)


def reading(tokens):
    """It wants the label of the option that its input names, after any thinking has closed."""
    text, logits = bytes(it for it in tokens if it < 256).decode(), np.zeros_like(babble([]))
    asked, _, said = text.rpartition("assistant:")
    wanted = re.search(r"want (\w+)", asked)
    label = wanted and re.search(rf"^([A-Z]+)\. {wanted[1]}$", asked, re.MULTILINE)
    whole = ("\n</think>\n\n" if said.startswith("\n") else " ") + (label[1] if label else "Yes")
    if whole.startswith(said) and whole != said:
        logits[ord(whole[len(said)])] = 30
    return logits


@pytest.mark.parametrize(
    "shape", [{}, {"can_trim": False, "can_save": True}], ids=["plain", "hybrid"]
)
def test_400_questions_and_255_options_that_begin_alike_read_the_input_once(serve, shape):
    client = serve(
        ScriptedRunner(
            reading, batch_tokens=4096, batch_logits=64, sequences=64, tokens=2**15, **shape
        )
    )
    options = [f"item{n}" for n in range(255)]
    levels = {
        "type": "score",
        "instructions": "How?",
        "levels": [{"label": it} for it in options[24:27]],
    }
    decision = decide(
        client, "I want item25. " + "~" * 200, choosing(*options), levels, *[TRUE] * 398
    )
    choice, score, *rest = decision.answers
    assert (choice.choice, choice.confidence) == ("item25", pytest.approx(1))
    assert [it.value for it in choice.probabilities] == options
    assert (score.score, score.probabilities[1].label) == (pytest.approx(1), "item25")
    assert {(it.name, round(it.probability, 3)) for it in rest} == {("late", 1)}
    assert client.runner.fed.count(ord("~")) == 200
    assert max(map(len, client.runner.batches)) > 4


def test_a_thinking_model_answers_without_thinking(serve):
    client = serve(ScriptedRunner(reading), model={"chat_template": OPENER})
    [answer] = decide(client, "I want true", choosing("true", True, "b")).answers
    assert (answer.choice, answer.confidence) == (True, pytest.approx(1))


def test_the_input_may_be_a_conversation_with_calls_and_images(serve):
    client = serve(Seeing())
    parts = [
        {"type": "input_image", "image_url": data_url(letters("a"))},
        {"type": "input_json", "data": {"b": 1}},
    ]
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "seen"}
    decide(client, [*user(parts), call, result], TRUE)
    assert re.search(
        r'\[aaa].*"b": 1.*look.*seen.*Is it late', client.runner.last_read(), re.DOTALL
    )


def test_probabilities_are_those_of_transformers_here_and_through_a_server(smol, reference):
    def chances(options, labels):
        lines = "".join(f"{letter}. {it}\n" for letter, it in zip("AB", options, strict=True))
        text = f"It barks.\n\nWhich?\n{lines}Answer with the letter."
        ids = reference.tokenizer.apply_chat_template(
            user(text), add_generation_prompt=True, return_dict=False
        )
        row = reference.model(torch.tensor([ids])).logits[0, -1].softmax(0)
        weights = [
            sum(float(row[reference.tokenizer.encode(gap + it)[0]]) for gap in ("", " "))
            for it in labels
        ]
        return np.divide(weights, sum(weights))

    expected = (chances(["cat", "dog"], "AB") + chances(["dog", "cat"], "BA")) / 2
    [answer] = decide(smol, "It barks.", choosing("cat", "dog")).answers
    assert [it.probability for it in answer.probabilities] == pytest.approx(expected, abs=0.005)


def test_a_remote_server_answers_as_far_as_its_logprobs_go(serve):
    behind = serve(ScriptedRunner(reading))
    with in_front_of(f"{behind.url}/v1") as front:
        assert decide(front, "I want b", choosing("a", "b", "c")).answers[0].choice == "b"
        body = {"input": "a", "questions": [choosing(*map(str, range(21)))]}
        assert error_in(front.http.post(PATH, json=body), 400)["param"] == "questions"


@pytest.mark.slow
def test_a_pipeline_decides():
    with Pipeline(SMOL) as pipeline:
        [answer] = pipeline.decide("It barks.", [choosing("cat", "dog")])
        assert sum(it["probability"] for it in answer["probabilities"]) == pytest.approx(1)
        with pytest.raises(Exception, match=r"questions\[0].choices"):
            pipeline.decide("a", [choosing("a")])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"questions": []}, "questions"),
        ({"questions": [TRUE] * 401}, "questions"),
        ({"questions": [TRUE, choosing("a", "a")]}, "questions[1].choices"),
        ({"questions": [choosing(*map(str, range(256)))]}, "questions[0].choices"),
        ({"questions": [choosing("a", 1)]}, "questions[0].choices[1].value"),
        ({"questions": [TRUE | {"type": "guess"}]}, "questions[0]"),
        ({"input": user([{"type": "input_image"}])}, "input[0].content[0]"),
        ({"input": "a" * 9000}, "input"),
        ({"temperature": 1}, "temperature"),
    ],
)
def test_bad_input_is_named(serve, fields, param):
    response = serve().http.post(PATH, json={"input": "a", "questions": [TRUE], **fields})
    assert error_in(response, 400)["param"] == param


def test_a_models_defaults_and_a_short_queue_do_not_get_in_the_way(serve):
    defaults = {"typical_p": 0.5, "guided_choice": ["x"], "confidence": True}
    client = serve(ScriptedRunner(reading), model={"defaults": defaults, "max_requests": 1})
    answers = decide(client, "I want b", *[choosing("a", "b")] * 4).answers
    assert [(it.choice, round(it.confidence, 3)) for it in answers] == [("b", 1)] * 4
    assert client.text(prompt="Go") == "x"


def test_an_option_that_a_remote_server_does_not_list_has_an_upper_bound(serve):
    row = np.full(len(babble([])), -50, np.float32)
    row[[*b"ABabcdefghijklmnopqrstuvwxyz"]] = [4, 3, *[2] * 26]
    row[ord("C")] = 1
    behind = serve(ScriptedRunner(lambda tokens: row))
    body = {"input": "a", "questions": [choosing("x", "y", "z")]}
    exact = behind.http.post(PATH, json=body).json()["answers"][0]["probabilities"]
    with in_front_of(f"{behind.url}/v1", profile="openai") as front:
        found = front.http.post(PATH, json=body).json()["answers"][0]["probabilities"]
    for at in (0, 2):  # Each is C in one of the two orders.
        assert found[at]["probability"] < found[at]["at_most"] >= exact[at]["probability"]
    assert "at_most" not in found[1]


def test_one_model_of_a_route_answers_every_question(serve):
    behind = serve(ScriptedRunner(reading))
    remote = {"source": f"{behind.url}/v1", "backend": "remote"}
    routes = {"routing": {"routes": {"both": ["far", "fake"]}}}
    client = serve(ScriptedRunner(reading), others={"far": remote}, plugins=routes)
    questions = [choosing("a", "b"), choosing(*map(str, range(21)))]
    body = {"model": "both", "input": "I want b", "questions": questions}
    assert client.http.post(PATH, json=body).json()["model"] == "fake"
    assert b"a\nB. b" in bytes(id for id in client.runner.fed if id < 256)
    assert client.http.post(PATH, json=body | {"questions": questions[:1]}).json()["model"] == "far"

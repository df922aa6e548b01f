"""Every way to ask for a format, and how a format goes with the other fields."""

import json
import re
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from gateway.testing.scripted import ScriptedRunner, saying
from tests.support.schemas import record, response_format
from tests.support.server import text_of, user

COLOUR = record(colour={"enum": ["red", "green", "blue"]})
AS_JSON = r'\{"colour": "(red|green|blue)"\}'


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (response_format(COLOUR), AS_JSON),
        ({"guided_json": COLOUR}, AS_JSON),
        ({"guided_json": json.dumps(COLOUR)}, AS_JSON),
        ({"structured_outputs": {"json": COLOUR, "regex": None}}, AS_JSON),
        ({"guided_regex": r"\d{3}-é/[A-C]"}, r"\d{3}-é/[A-C]"),
        ({"structured_outputs": {"regex": "X{2}"}}, "XX"),
        ({"guided_choice": ['a "b"', "😀\n", "1+1"]}, 'a "b"|😀\n|1\\+1'),
        ({"guided_choice": ["", "<end>"], "logit_bias": {"60": 100}}, "<end>"),
        ({"structured_outputs": {"choice": ["YES"]}}, "YES"),
        ({"guided_grammar": 'root ::= "SUM " [0-9] ("+" [0-9])?'}, r"SUM \d(\+\d)?"),
        (
            {"guided_grammar": r'root ::= "\u00e9\u0022\\u0041" [\u03b1-\u03b2] "\U0001F600"'},
            r'é"\\u0041[\u03b1\u03b2]😀',
        ),
        ({"structured_outputs": {"grammar": 'start: "(" /[A-Z]/ ")"'}}, r"\([A-Z]\)"),
    ],
)
def test_each_field_holds_on_both_routes(fake, fields, pattern):
    for prompt in ({"prompt": "Go"}, {"messages": user("Go")}):
        texts = fake.texts(**prompt, **fields, n=3, max_tokens=40, seed=1)
        assert all(re.fullmatch(pattern, text) for text in texts), texts


@pytest.mark.parametrize(
    "fields",
    [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_json_mode_takes_the_models_layout_and_ends_at_the_brace(serve, fields, indent):
    text = json.dumps({"a": [-1.5e30, {}, []], 'é\n"': None, "b": True}, indent=indent)
    client = serve(ScriptedRunner(saying(f"{text}  and more")))
    choice = client.choice(prompt="Go", max_tokens=199, **fields)
    assert (choice["text"], choice["finish_reason"]) == (text, "stop")


def test_json_mode_bounds_white_space_that_the_model_favours(serve):
    bias = {"10": 100, "9": 100, "34": 70, "125": 60, "49": 55}
    request = {"prompt": "Go", "max_tokens": 99, "logit_bias": bias}
    text = serve().text(**request, response_format={"type": "json_object"})
    assert isinstance(json.loads(text), dict)
    assert max(map(len, re.findall(r"\s+", text))) == 16


def test_a_real_model_cannot_pad_with_favoured_blanks(smol):
    schema = record(sizes={"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2})
    request = {"messages": user("Good morning."), "logit_bias": {"198": 100, "216": 100}}
    text = smol.text(**request, **response_format(schema), max_tokens=40, temperature=0)
    assert text == json.dumps(json.loads(text))


def test_the_separators_are_settings(serve):
    client = serve(plugins={"structured_output": {"item_separator": ",\n", "key_separator": ":"}})
    schema = record(a={"const": 1}, b={"const": [2, 3]})
    assert client.text(prompt="Go", guided_json=schema, max_tokens=30) == '{"a":1,\n"b":[2,\n3]}'


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    good: bool


class Home(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")
    town: str | None = Field(max_length=12)


def test_the_sdk_parses_a_pydantic_model(smol):
    reply = smol.sdk.chat.completions.parse(
        model=smol.model, messages=user("Describe a home."), response_format=Home, temperature=0
    )
    assert isinstance(reply.choices[0].message.parsed, Home)


def test_forced_tokens_have_the_models_own_logprobs(smol, reference):
    prompt = "A colour, as JSON: "
    choice = smol.choice(prompt=prompt, guided_json=COLOUR, logprobs=20, temperature=0)
    encode = reference.tokenizer.encode
    names = choice["logprobs"]["tokens"]
    ids = encode(prompt) + [encode(name)[0] for name in names]
    expected = reference.scores(ids)[-len(names) :]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=0.01)
    assert names[:3] == ['{"', "colour", '":']


@pytest.mark.parametrize("can_trim", [True, False])
@pytest.mark.parametrize("beams", [False, True])
def test_jump_forward_saves_passes_and_changes_nothing(serve, beams, can_trim):
    flags = {"enum": ["a", "bb", "a long way round"]}
    request = {"prompt": "Go", "guided_json": record(first=flags, second=flags, third=flags)}
    request |= {"n": 3, "seed": 1, "logprobs": 1, "max_tokens": 200, "use_beam_search": beams}
    jumping, stepping = (
        serve(ScriptedRunner(batch_logits=32, can_trim=can_trim), model={"jump_forward": on})
        for on in (True, False)
    )
    jumped, stepped = jumping.reply(**request), stepping.reply(**request)
    assert (jumped["choices"], jumped["usage"]) == (stepped["choices"], stepped["usage"])
    assert len(jumping.runner.batches) < len(stepping.runner.batches) / 2
    # A beam that waits for the others keeps its sequence, and is never read again.
    assert len(jumping.runner.fed) < 1.3 * len(stepping.runner.fed)


def test_beams_find_each_legal_text_once_and_add_no_filler(smol):
    request = {"messages": user("Pick a colour."), "use_beam_search": True, "max_tokens": 32}
    for width in (3, 5):
        texts = smol.texts(**request, n=width, **response_format(COLOUR))
        assert sorted(json.loads(text)["colour"] for text in texts) == ["blue", "green", "red"]


def test_a_choice_that_beams_do_not_find_is_neither_echoed_nor_begun(fake):
    request = {"prompt": "Go ", "guided_choice": ["far north", "far south"], "echo": True}
    chunks = fake.chunks(**request, use_beam_search=True, n=4)
    assert {each["index"] for chunk in chunks for each in chunk["choices"]} == {0, 1}
    assert {text_of(chunks, 0), text_of(chunks, 1)} == {"Go far north", "Go far south"}


def test_a_format_respects_token_limits_and_end_tokens(fake):
    def ending(**fields):
        reply = fake.reply(prompt="Go", **fields)
        [choice] = reply["choices"]
        return choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]

    eager = {"guided_regex": "A+", "logit_bias": {"257": 100}}
    assert ending(guided_regex="ABCDE", max_tokens=3) == ("ABC", "length", 3)
    assert ending(guided_regex="ABCDE", stop="CD") == ("AB", "stop", 4)
    assert ending(guided_regex="AB", min_tokens=5) == ("AB", "stop", 3)
    assert ending(**eager, min_tokens=5) == ("AAAAA", "stop", 6)
    assert ending(**eager, ignore_eos=True, max_tokens=5) == ("A", "length", 5)
    stopping = {"stop_token_ids": [256], "logit_bias": {"256": 100}}
    assert ending(guided_regex="ABC+", **stopping) == ("ABC", "stop", 4)


def test_a_format_can_be_a_models_default(serve):
    client = serve(model={"defaults": response_format(COLOUR)})
    jsonschema.validate(json.loads(client.text(prompt="Go", max_tokens=40)), COLOUR)
    assert client.text(prompt="Go", response_format={"type": "text"}).isalpha()
    assert client.text(prompt="Go", guided_regex="A") == "A"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "text", "schema": {}}}, "response_format.schema"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structured_outputs.structural_tag"),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "structured_outputs.choice"),
        ({"guided_regex": "a", **response_format(COLOUR)}, "guided_regex"),
        ({"structured_outputs": {}}, "structured_outputs"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": "[]"}, "guided_json"),
        ({"guided_json": {"properties": 5, "minProperties": "x"}}, "guided_json"),
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_grammar": ""}, "guided_grammar"),
        ({"guided_grammar": "root ::= nowhere"}, "guided_grammar"),
        ({"guided_grammar": "start: nowhere"}, "guided_grammar"),
    ],
)
def test_a_faulty_format_is_refused_before_the_stream_begins(fake, fields, param):
    assert fake.error(prompt="Go", stream=True, **fields)["param"] == param

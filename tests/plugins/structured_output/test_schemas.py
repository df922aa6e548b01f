"""A schema is enforced as `jsonschema` reads it, or is refused by its keyword."""

import json
import random
import re
from importlib.metadata import version
from itertools import combinations, product

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from gateway import Constraint
from gateway.testing import ScriptedRunner, saying
from gateway_structured_output.sources import source_of
from tests.support.schemas import record, response_format

BYTES = LLTokenizer("byte")
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
CLOSED = {
    "type": "object",
    "properties": {name: {"enum": [1, "x"]} for name in "abc"},
    "additionalProperties": False,
}
TREE = {
    "$defs": {
        "leaf": record(kind={"const": "leaf"}),
        "twig": record(kind={"const": "twig"}, next={"$ref": "#"}),
    },
    "oneOf": [{"$ref": "#/$defs/leaf"}, {"$ref": "#/$defs/twig"}],
}
# Makes a model with no sense close its strings, lists and numbers.
CLOSING = {str(byte): 50 for byte in b'"]},'} | {"257": 50}


@pytest.mark.parametrize(
    "schema",
    [
        {**STRING, "pattern": "^[a-z]+$", "minLength": 9, "maxLength": 10},
        {**INTEGER, "minimum": 70, "maximum": 98, "multipleOf": 7},
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.5},
        {**INTEGER, "minimum": 2**60 + 1, "maximum": 2**60 + 999},
        {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 3, "maxItems": 3},
        {"type": "array", "items": {"const": 1}, "maxItems": 1, "uniqueItems": True},
        {"type": "array", "prefixItems": [{"type": "null"}], "items": False, "uniqueItems": False},
        {**CLOSED, "minProperties": 1, "maxProperties": 3, "deprecated": True},
        {**CLOSED, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {**CLOSED, "not": {"required": ["a", "b"]}},
        {**CLOSED, "dependentRequired": {"a": ["c"]}},
        {**CLOSED, "dependentSchemas": {"a": {"properties": {"b": {"const": 1}}}}},
        {**STRING, "format": "date"},
        {**STRING, "format": "json-pointer"},
        {**STRING, "format": "uuid4"},
        {**STRING, "format": "a-note-to-self", "maxLength": 3},
        record(format={"const": {"not": 1, "format": "x"}}, uniqueItems={"const": False}),
        TREE,
    ],
    ids=json.dumps,
)
def test_every_reply_that_stops_is_valid(serve, schema):
    request = {"prompt": "Go", "n": 20, "seed": 1, "temperature": 2, "max_tokens": 150}
    choices = serve().reply(**request, **response_format(schema), logit_bias=CLOSING)["choices"]
    stopped = [choice["text"] for choice in choices if choice["finish_reason"] == "stop"]
    assert len(stopped) >= 10
    for text in stopped:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "contains": STRING}, "contains"),
        ({"if": STRING, "then": {"minLength": 1}}, '"if"'),
        ({"not": {"const": "a"}}, '"not"'),
        ({"propertyNames": {"maxLength": 1}}, "propertyNames"),
        ({"oneOf": [STRING, {"maxLength": 3}]}, "oneOf"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({**CLOSED, "maxProperties": 2}, "maxProperties"),
        ({**STRING, "pattern": r"^(?=.*7)\d{3}$"}, "pattern"),
        ({**STRING, "pattern": "^a$", "minLength": 2}, "'field' is unsatisfiable"),
        ({**STRING, "format": "regex"}, "format"),
        ({"const": 2**53 + 1}, "const"),
        ({"$ref": "#/nowhere"}, "$ref"),
        ({"$ref": "other.json"}, "$ref"),
        ({"type": "strnig"}, "type"),
        ({**INTEGER, "minimum": 2, "maximum": 1}, "'field' is unsatisfiable"),
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_refused_by_its_keyword(serve, schema, keyword):
    error = serve().error(prompt="Go", stream=True, **response_format(record(field=schema)))
    assert error["param"] == "response_format.json_schema.schema"
    assert keyword in error["message"].partition(": ")[2]


def test_a_schema_cannot_ask_for_lenience(serve):
    schema = {"x-guidance": {"lenient": True}, "uniqueItems": True}
    assert "x-guidance" in serve().error(prompt="Go", guided_json=schema)["message"]


def accepts(schema):
    """Whether the grammar takes a value, or None if there is no grammar."""
    _, text = source_of(Constraint("json", schema, "schema"), (", ", ": "))
    matcher = LLMatcher(BYTES, LLMatcher.grammar_from_json_schema(text), log_level=0)

    def test(value):
        copy = matcher.deep_copy()
        return copy.consume_tokens(list(json.dumps(value).encode())) and copy.is_accepting()

    return None if matcher.is_error() else test


def test_a_pattern_holds_after_a_character_that_json_escapes():
    chance, letters = random.Random(0), 'a\n"\\'
    atoms = ["a", r"\n", "\n", r"\x0a", '"', r"\\", r"[\n]", '["]', r"[a\\]", ".", r"[^a]"]
    texts = ["".join(each) for size in range(4) for each in product(letters, repeat=size)]
    for _ in range(40):
        pattern = "".join(chance.choice(atoms) + chance.choice(["", "", "+", "?"]) for _ in "123")
        takes = accepts({"type": "string", "pattern": f"^{pattern}$"})
        assert list(filter(takes, texts)) == [it for it in texts if re.fullmatch(pattern, it)]


def random_schema(chance, depth):
    def some(make):
        return [make() for _ in range(chance.randint(2, 3))]

    def inner():
        if chance.random() < 0.3:
            return {"$ref": f"#/$defs/{chance.choice('pq')}"} if depth == 2 else {}
        return random_schema(chance, depth - 1)

    keywords = {
        "type": lambda: chance.choice(["object", "object", "string", "integer", "number"]),
        "required": lambda: chance.sample("ab", chance.randint(1, 2)),
        "properties": lambda: {chance.choice("ab"): {"const": chance.choice([1, "x"])}},
        "dependentRequired": lambda: {"a": ["b"]},
    }
    if depth:
        keywords |= {"oneOf": lambda: some(inner), "anyOf": lambda: some(inner), "not": inner}
    return {name: keywords[name]() for name in chance.sample(list(keywords), chance.randint(1, 2))}


@pytest.mark.slow
def test_restated_schemas_mean_what_they_meant():
    values = [None, "x", 1, 1.5, [], {}]
    values += [{key: value} for key in "ab" for value in (1, "x")]
    values += [{"a": one, "b": other} for one, other in combinations([1, "x", 1, "x"], 2)]
    compiled = 0
    for seed in range(4000):
        chance = random.Random(seed)
        schema = {"properties": {"a": {}, "b": {}}, "allOf": [random_schema(chance, 2)]}
        if seed % 10 and "oneOf" not in schema["allOf"][0]:
            continue
        schema["$defs"] = {name: random_schema(chance, 1) for name in "pq"}
        if test := accepts(schema):
            compiled += "oneOf" in json.dumps(schema["allOf"])
            validator = jsonschema.Draft202012Validator(schema)
            assert list(map(test, values)) == list(map(validator.is_valid, values)), schema
    assert compiled > 50


def test_ranges_of_numbers_hold_at_their_ends():
    ends = [-10, -1.5, -1, -0.25, 0, 0.01, 1, 1.55]
    values = [*ends, *map(float, ends), *(end + step for end in ends for step in (-0.001, 0.001))]
    for (low, high), least, most in product(
        combinations(ends, 2), ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
    ):
        schema = {"type": "number", "allOf": [{least: low}, {most: high}]}
        taken = list(filter(accepts(schema), values))
        assert taken
        assert all(map(jsonschema.Draft202012Validator(schema).is_valid, taken)), schema


def test_a_discriminator_is_required_even_where_it_has_a_default():
    options = {name: {"type": "object", "properties": {"kind": {"const": name}}} for name in "pq"}
    schema = {"$defs": options, "oneOf": [{"$ref": "#/$defs/p"}, {"$ref": "#/$defs/q"}]}
    assert not accepts(schema)
    test = accepts(schema | {"discriminator": {"propertyName": "kind"}})
    assert [test({"kind": "q"}), test({})] == [True, False]


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("uri-reference", ["https://a.b/c", "//a.b", "../c?d#e", "#", ""], ["a b", "\\", "%zz"]),
        ("uri-template", ["file:///{path}{?a,b:3}", "{+a*}"], ["{a", "{}", "a b"]),
        ("relative-json-pointer", ["0", "1/a~1b", "2#"], ["/a", "01", "0/~2"]),
        (
            "date",
            ["2024-02-29", "2000-02-29", "0001-12-31"],
            ["2023-02-29", "1900-02-29", "0000-01-01"],
        ),
        ("date-time", ["2024-02-29T23:59:59Z"], ["2025-02-29T00:00:00Z", "2025-01-01T10:00:60Z"]),
        ("time", ["23:59:59.5+01:00"], ["10:00:60Z"]),
        ("byte", ["", "YQ==", "YWJj"], ["Y", "YQ=", "Y Q="]),
    ],
)
def test_added_string_formats_are_enforced(name, valid, invalid):
    test = accepts({**STRING, "format": name})
    assert [text for text in valid + invalid if test(text)] == valid


BOUNDED = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
ZOD = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
    r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0, 0.1, 0.9, 0.99, 1]),
        ({"type": "number", "exclusiveMinimum": -1, "exclusiveMaximum": 0}, [0, -0.9, -1]),
        ({**INTEGER, "minimum": -(2**63), "maximum": 2**63 - 1}, [-5, 10**18, 2**63]),
        ({"type": "number", "minimum": 1e-300, "maximum": 1.7e308}, [0, 0.5, 7]),
        ({"$ref": "#/components/a", "components": {"a": BOUNDED}}, [0, 0.25]),
        ({"oneOf": [BOUNDED, {"type": "array", "items": {"$ref": "#/oneOf/0"}}]}, [[0], [0.25]]),
        ({"$ref": "#/x/a", "x": {"a": {"type": "array", "items": {"$ref": "#/x/a"}}}}, [[[]], [1]]),
        (
            {"propertyNames": {"$ref": "#/$defs/k"}, "additionalProperties": INTEGER}
            | {"$defs": {"k": {**STRING, "enum": ["a", "b"], "title": "K"}}},
            [{}, {"a": 1, "b": 2}, {"b": "x"}, {"c": 1}],
        ),
        ({**STRING, "format": "email", "pattern": ZOD}, ["a.b@c.de", ".a@c.de", "a..b@c.de"]),
        ({"const": "a\x01\n/"}, ["a\x01\n/", "a", "a\n/"]),
        (record(a={"enum": ["a\x1bb", "\x7f"]}), [{"a": "a\x1bb"}, {"a": "ab"}, {"a": ""}]),
        ({**STRING, "pattern": r"^a\x1b\vb$"}, ["a\x1b\vb", "ab"]),
        ({"required": ["a\0"], "properties": {"a\0": INTEGER}}, [{"a\0": 1}, {"a": 1}]),
        ({**STRING, "maxLength": 2.0}, ["ab", "abc"]),
    ],
    ids=range(14),
)
def test_common_schemas_take_just_the_valid_values(schema, values):
    expected = list(map(jsonschema.Draft202012Validator(schema).is_valid, values))
    assert list(map(accepts(schema), values)) == expected
    assert len(set(expected)) == 2


A, B = ({"properties": {key: INTEGER}} for key in "ab")
NESTED = [{"properties": {"c": each}} for each in (A, B)]


@pytest.mark.parametrize(
    ("schema", "taken"),
    [
        (A, ["a"]),
        (A | {"additionalProperties": True}, ["a", "b", "ab", "az"]),
        (A | {"required": ["b"]}, ["b", "ab"]),
        ({"type": "object"}, ["a", "b", "ab", "az"]),
        ({"anyOf": [A, B]}, ["a", "b"]),
        ({"allOf": [A, B]}, ["a", "b", "ab"]),
        ({"$ref": "#/$defs/a", "$defs": {"a": A}}, ["a"]),
        ({"allOf": [{"$ref": "#/$defs/a"}, B], "$defs": {"a": A}}, ["a", "b", "ab"]),
        (A | {"dependentRequired": {"a": ["b"]}}, ["b", "ab"]),
    ],
    ids=json.dumps,
)
def test_an_object_has_only_the_keys_that_its_schema_lists(schema, taken):
    inner = schema.copy()
    within = accepts({"$defs": inner.pop("$defs", {}), "items": inner})
    values = {keys: dict.fromkeys(keys, 1) for keys in ("a", "b", "ab", "az")}
    assert [keys for keys, value in values.items() if accepts(schema)(value)] == taken
    assert [keys for keys, value in values.items() if within([value])] == taken


def test_an_object_that_two_schemas_describe_may_have_the_keys_of_both():
    assert accepts({"allOf": NESTED})({"c": {"a": 1, "b": 2}})
    assert accepts({"allOf": [{"items": A}, {"items": B}]})([{"a": 1, "b": 2}])
    assert accepts(NESTED[0] | {"patternProperties": {"^c": B}})({"c": {"a": 1, "b": 2}})


@pytest.mark.parametrize(
    "digits",
    [
        r"\d*\.?\d*$",
        r"\d*\.?\d{0,1}0*$",
        r"(?:\d{0,3}|(?=[\d.]{1,4}0*$)\d*\.\d*0*$)",
        r"(?:\d{0,2}|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,1}0*$)",
    ],
    ids=["any", "decimal_places", "max_digits", "both"],
)
def test_the_decimal_of_pydantic_2_13_is_enforced(digits):
    pattern = r"^(?!^[-+.]*$)[+-]?0*" + digits
    texts = ["", "+", ".", "-.", "0", "12", "-1.5", ".5", "007.50", "1.25", "123.4", "1.2.3", "1,5"]
    taken = filter(accepts({**STRING, "pattern": pattern}), texts)
    assert list(taken) == [text for text in texts if re.fullmatch(pattern, text)]


def test_thousands_of_choices_and_hundreds_of_optional_properties_are_taken(serve):
    client = serve(ScriptedRunner(saying('{"p499": 1}')))
    ask = {"prompt": "Go", "temperature": 0, "max_tokens": 30}
    choices = [json.dumps({f"p{number}": 1}) for number in range(5000)]
    wide = {"type": "object", "properties": {f"p{number}": INTEGER for number in range(500)}}
    assert client.text(**ask, guided_choice=choices) == '{"p499": 1}'
    assert client.text(**ask, guided_json=wide) == '{"p499": 1}'


@pytest.mark.xfail(
    version("llguidance") == "0.7.29", reason="A documented limit of that release.", strict=True
)
def test_an_escape_cannot_repeat_a_named_key(serve):
    client = serve(ScriptedRunner(saying(r'{"a": 1, "\u0061": 2}')))
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    schema["additionalProperties"] = True
    assert "u0061" not in client.text(prompt="Go", guided_json=schema, max_tokens=30, temperature=0)

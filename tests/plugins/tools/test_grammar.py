"""Whatever a format's grammar admits, the parser turns into arguments that fit the schema."""

import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, grammar_from

from gateway_structured_output.sources import source_of
from gateway_structured_output.vocabulary import build_tables
from gateway_tools.families import FALLBACK, KNOWN
from gateway_tools.fields import Fields, read_offer, read_toolset
from gateway_tools.grammar import constraint_for, read_arguments
from gateway_tools.parser import CallParser
from tests.support.agents import tool
from tests.support.calls import vocabulary_for

SCALARS = [
    {},
    {"type": "string"},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": "^[a-c]+\\d$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv6"},
    {"enum": ["a b", "it's", "null", 7, True]},
    {"type": "string", "pattern": "(^|-)a(b|$)|^c"},
    {"anyOf": [{"type": "string"}, {"type": "number"}], "maxLength": 1, "minimum": 10},
    {"const": None},
    {"type": "boolean"},
    {"type": "integer", "minimum": 3, "maximum": 12},
    {"type": "number"},
    {"type": ["string", "null", "boolean"]},
    {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 50}]},
    {"oneOf": [{"type": "string"}, {"type": "null"}]},
    {"type": "array", "prefixItems": [{"$ref": "#/$defs/leaf"}], "items": False},
    {"$ref": "#/$defs/tree"},
]
DEFINITIONS = {
    "leaf": {"const": "leaf"},
    "tree": {"type": "object", "properties": {"twig": {"$ref": "#/$defs/tree"}}},
}
FAVOURED = set(b"\"'\\{}[]()<>/,:=\n-.0157abcuxeNT")


def random_schema(chance, depth):
    match chance.randrange(5) if depth else 0:
        case 0 | 1:
            return chance.choice(SCALARS)
        case 2:
            sizes = chance.choice([{}, {"minItems": 1, "maxItems": 2}])
            return {"type": "array", "items": random_schema(chance, depth - 1), **sizes}
        case 3:
            return {"anyOf": [random_object(chance, depth - 1), {"type": "string"}]}
    return random_object(chance, depth - 1)


def random_object(chance, depth):
    keys = chance.sample(["a", "ab", "item", "x-y", "é"], chance.randint(1, 3))
    return {
        "type": "object",
        "properties": {key: random_schema(chance, depth) for key in keys},
        "required": keys[: chance.randint(0, 2)],
        **chance.choice([{}, {}, {"additionalProperties": {"type": "integer"}}]),
    }


def random_text(chance, matcher, tokenizer, endings):
    """The tokens of a whole text, or None if it goes on for too long."""
    tokens = []
    while len(tokens) < 1500 and not matcher.is_accepting():
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), matcher.get_error()
        allowed = np.flatnonzero(bits).tolist()
        likely = [each for each in allowed if each in FAVOURED or each > 255] or allowed
        step = [chance.choice(likely if chance.random() < 0.9 else allowed)]
        ending = chance.choice(endings)
        if chance.random() < 0.4 and matcher.validate_tokens(ending) == len(ending):
            step = ending
        assert matcher.consume_tokens(step), matcher.get_error()
        tokens += step
    return (
        b"".join(tokenizer.pieces[it] for it in tokens).decode() if matcher.is_accepting() else None
    )


FORMATS = [each for each in KNOWN if not each.is_json] + [FALLBACK]


@pytest.mark.parametrize("format", FORMATS, ids=lambda it: f"{it.call[:24]!r}")
def test_every_call_that_the_grammar_admits_is_valid_however_it_is_cut(format):
    texts = [*format.calls, format.parameter or "", *format.openings, format.closing, '<|"|>']
    tokenizer = vocabulary_for(" ".join(texts))
    tables, checked = build_tables(tokenizer), 0
    ending = (format.parameter or "{value}").partition("{value}")[2].partition("{")[0]
    endings = [ending or '"', "]]>" + ending, "<![CDATA[", "null", '<|"|>', "\\u00e9", "\\ud83d"]
    endings = [tokenizer.encode(each, control=True) for each in [endings[0]] * 4 + endings]
    for seed in range(30):
        chance = random.Random(seed)
        schema = random_object(chance, 2) | {"$defs": DEFINITIONS}
        offer = read_offer(read_toolset(Fields(tools=[tool("f", schema, strict=True)]), None))
        shapes = read_arguments(offer, format)
        constraint = constraint_for(
            offer, shapes, format, tokenizer, is_rigid=False, may_answer_freely=False
        )
        grammar = grammar_from(*source_of(constraint, (", ", ": ")))
        for _ in range(3):
            matcher = LLMatcher(tables, grammar, log_level=0)
            if text := random_text(chance, matcher, tokenizer, endings):
                whole, cut = (parse(format, shapes, pieces) for pieces in ([text], text))
                assert whole == cut, text
                for arguments in whole:
                    validator = jsonschema.Draft202012Validator(
                        schema, format_checker=jsonschema.FormatChecker()
                    )
                    assert validator.is_valid(json.loads(arguments)), (text, arguments, schema)
                checked += len(whole)
    assert checked > 45


def parse(format, shapes, pieces):
    parser, calls = CallParser(format, shapes), {}
    for delta in (delta for piece in pieces for delta in parser.feed(piece)[0]):
        calls[delta.index] = calls.get(delta.index, "") + delta.arguments
    assert parser.is_whole, "".join(pieces)
    return list(calls.values())

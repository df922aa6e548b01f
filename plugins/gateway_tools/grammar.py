"""The calls that an offer allows, as a grammar."""

from collections.abc import Mapping
from dataclasses import replace

from gateway import Constraint, Tokenizer
from gateway_tools.fields import Offer
from gateway_tools.formats import FREE, Format
from gateway_tools.lark import Rules, either, quoted
from gateway_tools.parameters import Parameters
from gateway_tools.schemas import SchemaReader, Shape
from gateway_tools.values import Values


def read_arguments(offer: Offer, format: Format) -> dict[str, Shape] | None:
    """By the name of each tool. None if the format cannot write what a strict one asks for."""
    shapes = {
        each.name: SchemaReader(
            each.parameters, strict=each.strict, prefers_json=format.is_json
        ).arguments
        for each in offer.callable.values()
    }
    takes_json = not format.parameter and format.notation != "python"
    return shapes if takes_json or all(map(_has_parameters, shapes.values())) else None


def _has_parameters(shape: Shape) -> bool:
    """In a union, a parameter's type could depend on the others, which the parser cannot tell."""
    return shape[0].type == "object" and (len(shape) == 1 or not shape[0].reader.strict)


def constraint_for(
    offer: Offer,
    shapes: Mapping[str, Shape],
    format: Format,
    tokenizer: Tokenizer,
    *,
    is_rigid: bool = False,
) -> Constraint:
    if is_rigid and format.trigger:
        format = replace(format, variants=(), options=format.options[:1])
    rules = Rules(tokenizer)
    values = Values(format, rules, is_rigid=is_rigid)
    arguments = {}
    for path, function in offer.callable.items():
        values.param, shape = f"{path}.parameters", shapes[function.name]
        if format.parameter:
            body = either(map(Parameters(format, rules, values).mapping, shape))
        elif format.notation == "python":
            body = either(values.mapping(each, as_keywords=True) for each in shape)
        else:
            body = values.value(shape)
        arguments[function.name] = rules.rule(body)
        values.finish()

    free = {name: f"/{regex}/" for name, regex in FREE.items()}
    free["option"] = rules.rule(either(map(rules.literal, format.options)))
    variants = []
    for pattern in format.calls:
        before, name, after = pattern.partition("{name}")
        tools = (
            rules.sequence(name + after, free | {"name": quoted(tool), "arguments": rule})
            for tool, rule in arguments.items()
        )
        variants.append(f"{rules.sequence(before, free)} {either(tools)}")
    call = rules.rule(" | ".join(variants))
    several = offer.allows_many and format.separator is not None
    more = f"({rules.literal(format.separator or '')} {call})*" if several else ""
    openings, closing = either(map(rules.literal, format.openings)), rules.literal(format.closing)
    # Some templates have a line break or two before the end of the turn.
    breaks = "" if is_rigid else r'("\n" "\n"?)?'
    start = f"{openings} {call} {more} {closing} {breaks}"
    return rules.constraint(start, [each.parameters for each in offer.callable.values()])

"""The calls that an offer allows, as a grammar."""

from collections.abc import Mapping

from gateway import Constraint, Tokenizer
from gateway_tools.fields import Offer, schema_of
from gateway_tools.formats import FREE, Format
from gateway_tools.lark import Rules, either, quoted
from gateway_tools.parameters import Parameters
from gateway_tools.schemas import SchemaReader, Shape
from gateway_tools.values import Values, but


def read_arguments(offer: Offer, format: Format) -> dict[str, Shape] | None:
    """By the name of each tool. None if the format cannot write what a strict one asks for."""
    shapes = {
        each.name: SchemaReader(
            schema_of(each), strict=each.strict, prefers_json=format.is_json
        ).arguments
        for each in offer.callable
    }
    takes_json = not format.parameter and format.notation != "python"
    return shapes if takes_json or all(map(_has_parameters, shapes.values())) else None


def any_arguments(format: Format) -> Shape:
    schema = {"type": "object", "additionalProperties": True}
    return SchemaReader(schema, strict=False, prefers_json=format.is_json).arguments


def _has_parameters(shape: Shape) -> bool:
    """In a union, a parameter's type could depend on the others, which the parser cannot tell."""
    return shape[0].type == "object" and (len(shape) == 1 or not shape[0].reader.strict)


def constraint_for(
    offer: Offer,
    shapes: Mapping[str, Shape],
    format: Format,
    tokenizer: Tokenizer,
    *,
    is_rigid: bool,
    may_answer_freely: bool,
) -> Constraint:
    """A call of a tool that is not on offer is allowed, or its name would be forced into another's.

    Only a first call must be real, unless any text would do instead.
    """
    rules = Rules(tokenizer)
    values = Values(format, rules, is_rigid=is_rigid)

    def arguments(shape: Shape, param: str) -> str:
        values.param = param
        if format.parameter:
            body = either(map(Parameters(format, rules, values).mapping, shape))
        elif format.notation == "python":
            body = either(values.mapping(each, as_keywords=True) for each in shape)
        else:
            body = values.value(shape)
        rule = rules.rule(body)
        values.finish()
        return rule

    offered = {
        quoted(function.name): arguments(
            shapes[function.name], f"{function.param}.{function.schema_key}"
        )
        for function in offer.callable
    }
    call = first = _call(format, rules, offered)
    if (pattern := format.other_name()) and not is_rigid:
        other = rules.terminal(but(f"/{pattern}/", list(offered)))
        invented = _call(format, rules, {other: arguments(any_arguments(format), "tools")})
        call = rules.rule(f"{call} | {invented}")
        first = call if may_answer_freely else first
    several = offer.allows_many and format.separator is not None
    more = f"({rules.literal(format.separator or '')} {call})*" if several else ""
    openings, closing = either(map(rules.literal, format.openings)), rules.literal(format.closing)
    # Some templates have a line break or two before the end of the turn.
    breaks = "" if is_rigid else r'("\n" "\n"?)?'
    start = f"{openings} {first} {more} {closing} {breaks}"
    return rules.constraint(start, [schema_of(each) for each in offer.callable])


def _call(format: Format, rules: Rules, arguments: Mapping[str, str]) -> str:
    """`arguments` has the rule for each name's terminal."""
    free = {name: f"/{regex}/" for name, regex in FREE.items()}
    free["option"] = rules.rule(either(map(rules.literal, format.options)))
    variants = []
    for pattern in format.calls:
        before, name, after = pattern.partition("{name}")
        tools = (
            rules.sequence(name + after, free | {"name": tool, "arguments": rule})
            for tool, rule in arguments.items()
        )
        variants.append(f"{rules.sequence(before, free)} {either(tools)}")
    return rules.rule(" | ".join(variants))

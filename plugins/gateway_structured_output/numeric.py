"""Keeps llguidance from letting through numbers that a schema forbids."""

import math
from typing import Any

HAIR = 1e-12
# It writes a bound as a 64-bit integer.
LARGEST = 9 * 10**18


def tighten_numbers(schema: dict[str, Any]) -> None:
    for inclusive, inwards in (("minimum", 1), ("maximum", -1)):
        exclusive = f"exclusive{inclusive.title()}"
        if schema.get(exclusive) is True and inclusive in schema:  # As draft 4 says it.
            schema[exclusive] = schema.pop(inclusive)
        for keyword in (inclusive, exclusive):
            bound = schema.get(keyword)
            if isinstance(bound, bool) or not isinstance(bound, int | float):
                continue
            if bound * inwards < -LARGEST or 0 < bound * inwards < HAIR:
                schema[keyword] = inwards * (HAIR if abs(bound) < 1 else -LARGEST)
                continue
            # It holds a bound as a float, which may lie outside.
            rounds_out = float(bound) < bound if inwards > 0 else float(bound) > bound
            # In a range such as 0 < x < 0.5, it takes a whole number at the open end nearer 0.
            whole = keyword == exclusive and bound % 1 == 0 and schema.get("type") != "integer"
            if rounds_out or (whole and bound * inwards >= 0):
                schema[keyword] = bound + inwards * max(HAIR, math.ulp(bound))
    for keyword in ("const", "enum"):
        if _loses_digits(schema.get(keyword)):
            raise ValueError(f"{keyword} has an integer with too many digits to enforce")


def _loses_digits(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_loses_digits, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > 2**53

"""The string formats that llguidance lacks, or is too lax with."""

import re
from typing import Any

from gateway_structured_output.logic import Schema
from gateway_structured_output.release import HAS_URIS

# The rest of JSON Schema's own. llguidance enforces each of these, or refuses it.
STANDARD = {
    *("duration", "email", "idn-email", "hostname", "idn-hostname"),
    *("ipv4", "ipv6", "iri", "iri-reference", "uuid", "regex"),
}

ESCAPE = "%[0-9A-Fa-f]{2}"
PLAIN = "A-Za-z0-9._~!$&'()*+,;=@-"
PATH = f"([/:{PLAIN}]|{ESCAPE})*"
QUERY = f"([/:?{PLAIN}]|{ESCAPE})*"
NAME = f"([A-Za-z0-9._~!$&'()*+,;=-]|{ESCAPE})"
HOST = rf"//(({NAME}|:)*@)?({NAME}*|\[[0-9A-Fa-f]*:[0-9A-Fa-f:.]+\])(:[0-9]*)?"
RELATIVE = rf"({HOST}(/{PATH})?|/|/?([{PLAIN}]|{ESCAPE})+(/{PATH})?)?(\?{QUERY})?(#{QUERY})?"
VARIABLE = r"[A-Za-z0-9_]+(\.[A-Za-z0-9_]+)*(:[1-9][0-9]{0,3}|\*)?"
EXPRESSION = rf"\{{[+#./;?&]?{VARIABLE}(,{VARIABLE})*\}}"
POINTER = "(/([^/~]|~[01])*)*"
BASE64 = "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"
YEAR = "([1-9]...|.[1-9]..|..[1-9].|...[1-9])"
FOURTH = "(0[48]|[2468][048]|[13579][26])"
DAY = f"({YEAR}-(0[13-9]-..|1.-..|02-[01].|02-2[0-8])|(..{FOURTH}|{FOURTH}00)-02-29)"
# zod's pattern for an address, and the same without looking ahead.
DOMAIN = r"[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
ZOD_EMAIL = rf"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*){DOMAIN}"
PLAIN_EMAIL = rf"^([A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*{DOMAIN}"
# How pydantic's pattern for a Decimal begins, and how it goes on under `max_digits`.
DECIMAL, SIGN = r"^(?!^[-+.]*$)[+-]?0*", "^[+-]?0*"
LIMITED_DIGITS = re.compile(r"\(\?:([^|$]*)\$?\|\(\?=([^$]*)\$\)([^$]*)\$\)\$?")

DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
TIME = rf"{MINUTE}:[0-5]\d(\.\d+)?([Zz]|[+-]{MINUTE})"
PERIOD = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
WORD = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
OCTET = r"(25[0-5]|(2[0-4]|1\d|[1-9])?\d)"
HEX = "[0-9A-Fa-f]"
GROUP = f"{HEX}{{1,4}}"
# llguidance has these only within JSON's quotes.
BARE = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}[Tt]{TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({PERIOD})?|{PERIOD}|\d+W)",
    "email": rf"{WORD}(\.{WORD})*@{LABEL}(\.{LABEL})*",
    "hostname": rf"{LABEL}(\.{LABEL})*",
    "ipv4": rf"({OCTET}\.){{3}}{OCTET}",
    "ipv6": "|".join(
        [
            f"({GROUP}:){{7}}{GROUP}",
            rf"::([Ff]{{4}}:)?({OCTET}\.){{3}}{OCTET}",
            f"::({GROUP}(:{GROUP}){{0,6}})?",
            *(f"({GROUP}:){{{n}}}(:|(:{GROUP}){{1,{7 - n}}})" for n in range(1, 7)),
        ]
    ),
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{RELATIVE}",
}


def _matching(pattern: str) -> Schema:
    return {"pattern": f"^({pattern})$"}


URI = {"format": "uri"} if HAS_URIS else _matching(BARE["uri"])
RESTATED: dict[str, Schema] = {
    "uri": URI,
    # Its own have a year 0, a 29 February in every year and a leap second in every minute.
    "date": {"format": "date", "pattern": f"^{DAY}"},
    "date-time": {"format": "date-time", "pattern": f"^{DAY}.{{7}}[0-5]"},
    "time": {"format": "time", "pattern": "^.{6}[0-5]"},
    "uri-reference": {"anyOf": [URI, _matching(RELATIVE)]},
    "uri-template": _matching(rf"([A-Za-z0-9!#$&()*+,./:;=?@\[\]_~-]|{ESCAPE}|{EXPRESSION})*"),
    "json-pointer": _matching(POINTER),
    "relative-json-pointer": _matching(f"(0|[1-9][0-9]*)(#|{POINTER})"),
    # OpenAPI's, pydantic's and zod's.
    "byte": _matching(BASE64),
    "base64": _matching(BASE64),
    "url": URI,
    **{
        f"uuid{version}": {"format": "uuid", "pattern": f"^.{{14}}{version}.{{4}}[89ab]"}
        for version in range(1, 9)
    },
}


def restate_pattern(schema: dict[str, Any]) -> list[Schema]:
    """The patterns of well-known libraries that look ahead, which llguidance cannot."""
    pattern = schema.get("pattern")
    if pattern == ZOD_EMAIL:
        schema["pattern"] = PLAIN_EMAIL
    if not isinstance(pattern, str) or not pattern.startswith(DECIMAL):
        return []
    schema["pattern"], digits = r"[^-+.]", pattern.removeprefix(DECIMAL)
    if not (found := LIMITED_DIGITS.fullmatch(digits)):
        return [{"pattern": SIGN + digits}]
    whole, length, fraction = ({"pattern": f"{SIGN}{each}$"} for each in found.groups())
    return [{"anyOf": [whole, {"allOf": [length, fraction]}]}]


def restate_format(schema: dict[str, Any]) -> list[Schema]:
    """A format that no standard defines is an annotation, as JSON Schema says."""
    name = schema.get("format")
    if not isinstance(name, str) or name in STANDARD:
        return []
    del schema["format"]
    return [RESTATED[name]] if name in RESTATED else []

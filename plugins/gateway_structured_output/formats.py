"""The string formats that llguidance lacks, or is too lax with."""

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
HOST = r"//[A-Za-z0-9.-]*(:[0-9]*)?"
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


def _matching(pattern: str) -> Schema:
    return {"pattern": f"^({pattern})$"}


URI = {"format": "uri"} if HAS_URIS else _matching(f"[A-Za-z][A-Za-z0-9+.-]*:{RELATIVE}")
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


def restate_format(schema: dict[str, Any]) -> list[Schema]:
    """A format that no standard defines is an annotation, as JSON Schema says."""
    if schema.get("pattern") == ZOD_EMAIL:
        schema["pattern"] = PLAIN_EMAIL
    name = schema.get("format")
    if not isinstance(name, str) or name in STANDARD:
        return []
    del schema["format"]
    return [RESTATED[name]] if name in RESTATED else []

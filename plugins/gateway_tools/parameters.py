"""The rules for arguments that each have their own tags, within which a string has no quotes."""

from collections.abc import Iterator

from gateway_tools.formats import Format, start_of
from gateway_tools.lark import ANY_BYTES, Rules, either, quoted, series
from gateway_tools.schemas import Option, Shape
from gateway_tools.values import Values, but, counts

ITEM = "item"
# Where a value may also be a string, a text that begins so is a list or an object.
OPENINGS = {"array": r"""\[["'{\[\]0-9 \ntfnTFN-]""", "object": r"""\{["'} \n]"""}


class Parameters:
    def __init__(self, format: Format, rules: Rules, values: Values) -> None:
        self._format, self._rules, self._values = format, rules, values
        self._head, _, tail = (format.parameter or "").partition("{value}")
        self._ending = start_of(tail)
        self._rest = tail.removeprefix(self._ending)
        self._nests = format.notation == "xml"

    def mapping(self, option: Option) -> str:
        members = {key: self._parameter(quoted(key), it) for key, it in option.properties.items()}
        other = None
        if option.others:
            listed = [*option.keywords.get("properties", ()), *members]
            key = self._rules.terminal(
                but(f"/{self._format.any_key()}/", list(map(quoted, listed)))
            )
            other = self._parameter(key, option.others)
        if not members and not other:
            return ""
        needed = option.required - set(implied_nulls(option) if self._nests else ())
        required = [members.pop(key) for key in list(members) if key in needed]
        inside = self._rules.members(required, list(members.values()), other, "")
        return inside if required else f"({inside})?"

    def _parameter(self, key: str, shape: Shape) -> str:
        rules, types = self._rules, self._format.types
        choices = []
        for label in dict.fromkeys(types.values()) or [""]:
            if options := tuple(each for each in shape if types.get(each.type, label) == label):
                value = self._value(options)
                head = rules.sequence(self._head, {"key": key, "type": rules.literal(label)})
                choices.append(f"{head} {value} {rules.sequence(self._rest, {'key': key})}")
        return rules.rule(" | ".join(choices))

    def _value(self, options: Shape) -> str:
        return self._values.later(options, lambda: " | ".join(self._spellings(options)))

    def _spellings(self, options: Shape) -> Iterator[str]:
        """Each takes the ending too."""
        rules, values = self._rules, self._values
        texts = [values.text(each) for each in options if each.type == "string"]
        # A word may begin as a text does, and the lexer follows only the longer of the two.
        words = [each for each in options if each.type in ("null", "boolean")]
        spelt = [quoted(word) for each in words for word in values.words(each)]
        for option in options:
            if option.type in OPENINGS and self._nests:
                yield f"{self._nested(option)} {rules.literal(self._ending)}"
            elif option.type != "string" and not (texts and option in words):
                yield f"{values.option(option)} {rules.literal(self._ending)}"
        if self._nests and any(each.type == "null" for each in options) and not texts:
            yield rules.literal(self._ending)
        if not texts:
            return
        types = [] if self._nests else [each.type for each in options if each.type in OPENINGS]
        others = [f"/{OPENINGS[it]}/ {ANY_BYTES} | {quoted(OPENINGS[it][1])}" for it in types]
        if wrapping := self._format.wrapping:
            others.append(f"{quoted(wrapping[0])} {ANY_BYTES}")
            yield rules.text(f"{quoted(wrapping[0])} {either(texts)}", wrapping[1] + self._ending)
        yield rules.text(but(either([*texts, *spelt]), others), self._ending)

    def _nested(self, option: Option) -> str:
        if option.type == "object":
            return self.mapping(option)
        least, most = counts(option)
        if most == 0:
            return ""
        items = series(self._parameter(quoted(ITEM), option.items), "", least, most)
        return items if least else f"({items})?"


def implied_nulls(option: Option) -> list[str]:
    """In `xml`, a null is left out, even where its key is required."""
    return [
        key
        for key, shape in option.properties.items()
        if key in option.required and any(each.type == "null" for each in shape)
    ]

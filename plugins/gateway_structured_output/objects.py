"""Holds objects to the properties that they list. A model would otherwise invent more, for ever.

It runs after the rewriting, where no keyword negates another, so it can only narrow a schema.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeAlias

from gateway_structured_output.references import References

Keywords: TypeAlias = dict[str, Any]

OPENING = {"patternProperties", "unevaluatedProperties", "minProperties", "const", "enum"}
UNKNOWN: Keywords = {"minProperties": 0}  # It may have any keys.
MOST_STEPS = 200_000


def close_objects(root: Keywords, *, even_if_open: bool) -> None:
    """In place. `even_if_open` overrules an `additionalProperties` beside the properties."""
    _Closer(root, even_if_open).run()


class _Closer:
    def __init__(self, root: Keywords, even_if_open: bool) -> None:
        self._root = root
        self._references = References(root)
        self._opening = OPENING if even_if_open else {*OPENING, "additionalProperties"}
        self._shared: set[int] = set()  # Those that describe an object together with others.
        self._steps = MOST_STEPS

    def run(self) -> None:
        values = {id(self._root): self._root}
        for schema in (everything := list(self._reach([self._root], deep=True))):
            values |= {id(each): each for each in _children(schema)}
        wholes = [each for value in values.values() for each in self._combinations(value)]
        closures = {id(whole): (whole, self._share(whole)) for whole in wholes}
        if self._steps <= 0:  # Which of them are shared is not known, so all stay open.
            return
        for schema in everything:
            is_alone = id(schema) not in self._shared and id(schema) not in closures
            if is_alone and _lists(schema) and not schema.keys() & self._opening:
                schema |= _only(schema["properties"], schema.get("required", []))
        for whole, closure in closures.values():
            if closure and id(whole) not in self._shared:
                whole["allOf"] = [*whole.get("allOf", ()), closure]

    def _combinations(self, schema: Keywords) -> Iterator[Keywords]:
        """The outermost schemas in which several parts speak of one object's keys."""
        pending, seen = [schema], set[int]()
        while pending and self._steps > 0:
            if id(each := pending.pop()) in seen:
                continue
            seen.add(id(each))
            if self._combines(each):
                yield each
            else:
                pending += [member for part in self._parts(each) for member in part]

    def _combines(self, schema: Keywords) -> bool:
        parts = [[_own(schema)], *(list(self._reach(part)) for part in self._parts(schema))]
        listing = [part for part in parts if any(map(_lists, part))]
        nesting = [part for part in parts if any(map(_children, part))]
        if len(listing) > 1 or len(nesting) > 1 or (listing and "patternProperties" in schema):
            return True
        if not listing:
            return False
        others = [each for part in parts if part is not listing[0] for each in part]
        required = {key for each in others for key in _required(each)}
        return any(each.keys() & self._opening for each in others) or any(
            required - each["properties"].keys() for each in listing[0] if _lists(each)
        )

    def _share(self, whole: Keywords) -> Keywords | None:
        """Keeps the parts open, and returns what closes the whole."""
        members = list(self._reach([whole]))
        self._shared.update(map(id, members[1:]))
        children = [each for member in members for each in _named_children(member)]
        counts = Counter(place for place, _ in children)
        repeated = [child for place, child in children if counts[place] > 1 or counts[None]]
        self._shared.update(map(id, self._reach(repeated, deep=True)))
        if any(each.keys() & self._opening for each in members):
            return None
        names = [key for it in members for key in (*it.get("properties", ()), *_required(it))]
        return _only({}, names) if any(map(_lists, members)) else None

    def _parts(self, schema: Keywords) -> list[list[Keywords]]:
        """All of the parts apply to the value, and of each part one member does."""
        reference = schema.get("$ref")
        target = isinstance(reference, str) and (self._references.follow(reference) or UNKNOWN)
        alone = [target, *_as_list(schema.get("allOf"))]
        parts = [*([each] for each in alone), schema.get("anyOf"), schema.get("oneOf")]
        return [members for part in parts if (members := _schemas(part))]

    def _reach(self, schemas: list[Keywords], *, deep: bool = False) -> Iterator[Keywords]:
        """These and their parts, and if `deep`, the schemas of the values within too."""
        pending, seen = schemas[::-1], set[int]()
        while pending and self._steps > 0:
            self._steps -= 1
            if id(schema := pending.pop()) not in seen:
                seen.add(id(schema))
                yield schema
                pending += [each for part in self._parts(schema) for each in part][::-1]
                pending += _children(schema) if deep else ()


def _only(properties: Keywords, names: list[str]) -> Keywords:
    more = {name: True for name in names if name not in properties}
    return {"properties": properties | more, "additionalProperties": False}


def _lists(schema: Keywords) -> bool:
    properties = schema.get("properties")
    return isinstance(properties, dict) and any(each is not False for each in properties.values())


def _own(schema: Keywords) -> Keywords:
    return {key: schema[key] for key in schema.keys() - {"$ref", "allOf", "anyOf", "oneOf"}}


def _required(schema: Keywords) -> list[str]:
    return _as_list(schema.get("required"))


def _children(schema: Keywords) -> list[Keywords]:
    return [child for _, child in _named_children(schema)]


def _named_children(schema: Keywords) -> list[tuple[str | None, Keywords]]:
    """The schemas of the values within, each with its key if it has one."""
    named = schema.get("properties", {}).items()
    others = [
        *schema.get("patternProperties", {}).values(),
        *_as_list(schema.get("prefixItems")),
        *_as_list(schema.get("items")),
        *(schema.get(key) for key in ("items", "additionalItems", "additionalProperties")),
    ]
    found = [*named, *((None, each) for each in others)]
    return [(key, each) for key, each in found if isinstance(each, dict)]


def _schemas(part: object) -> list[Keywords]:
    return [each for each in _as_list(part) if isinstance(each, dict)]


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []

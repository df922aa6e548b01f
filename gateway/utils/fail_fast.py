"""Makes any pydantic model, a plugin's included, stop at the first bad item of a collection.

By default pydantic keeps an error for every item, in every arm of a union, even if a later arm
fits. That takes a thousand times the memory of the input.

A field for integers also takes `2.0`, as JSON Schema has it, since many programs write that.
"""

import threading
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from pydantic import BaseModel
from pydantic_core import SchemaValidator, core_schema

COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")
NOT_SCHEMAS = ("default", "metadata", "serialization", "config", "custom_error_context")
# Their keys are the model author's names, so none has a special meaning.
BY_NAME = ("fields", "choices")

_building = threading.Lock()


@lru_cache(256)
def fail_fast_validator(model: type[BaseModel]) -> SchemaValidator:
    model.model_rebuild()
    configs: dict[Any, Any] = {}
    schema = _rewritten(model.__pydantic_core_schema__, configs)
    with _building:
        # pydantic would use a complete class's own validator, and pass over the schema given here.
        complete = [kind for kind in configs if vars(kind).get("__pydantic_complete__")]
        try:
            for kind in complete:
                kind.__pydantic_complete__ = False
            return SchemaValidator(schema, configs.get(model))
        finally:
            for kind in complete:
                kind.__pydantic_complete__ = True


def _rewritten(node: Any, configs: dict[Any, Any]) -> Any:
    """A copy of a core schema. The classes in it are added to `configs`."""
    if type(node) in (list, tuple):
        return type(node)(_rewritten(each, configs) for each in node)
    if not isinstance(node, dict):
        return node
    copy = dict(node)
    for key in node.keys() - {*NOT_SCHEMAS}:
        if key in BY_NAME and isinstance(node[key], dict):
            copy[key] = {name: _rewritten(each, configs) for name, each in node[key].items()}
        else:
            copy[key] = _rewritten(node[key], configs)
    kind, config = node.get("type"), node.get("config", {})
    if kind in COLLECTIONS:
        copy["fail_fast"] = True
    elif kind in ("model", "dataclass"):
        configs[node["cls"]] = config
    if kind == "model" and config.get("extra_fields_behavior") == "forbid":
        copy["schema"] = _forbidding_few(copy["schema"])
    if kind == "model-field":
        copy["schema"] = _taking_whole_floats(copy["schema"])
    return copy


def _taking_whole_floats(schema: Any) -> Any:
    """Not within lists, where a call for each item would be slow."""
    if schema["type"] in ("default", "nullable") or schema["type"].startswith("function-"):
        inner = schema.get("schema")
        return {**schema, "schema": _taking_whole_floats(inner)} if inner else schema
    arms = schema["choices"] if schema["type"] == "union" else [schema]
    kinds = {(arm[0] if isinstance(arm, tuple) else arm)["type"] for arm in arms}
    if "int" not in kinds or "float" in kinds:
        return schema
    return core_schema.no_info_before_validator_function(_as_integer, schema)


def _as_integer(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _forbidding_few(schema: Any) -> Any:
    """Inside the model's own validators, which may drop keys."""
    if schema["type"] != "model-fields":
        inner = schema.get("schema") if schema["type"].startswith("function") else None
        return {**schema, "schema": _forbidding_few(inner)} if inner else schema
    cut = partial(_first_keys, 2 * len(schema["fields"]) + 64)
    return core_schema.no_info_before_validator_function(cut, schema)


def _first_keys(count: int, data: object) -> object:
    """There is an unknown key among this many, and each would be an error of its own."""
    if isinstance(data, dict) and len(data) > count:
        return dict(islice(data.items(), count))
    return data

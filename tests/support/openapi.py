"""Checks a reply against OpenAI's API description."""

import json
from functools import cache
from pathlib import Path

import jsonschema_rs


def _with_nulls(schema):
    """OpenAPI 3.0's `nullable`, which the description still uses, in JSON Schema's terms."""
    if isinstance(schema, list):
        return [_with_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {key: _with_nulls(value) for key, value in schema.items() if key != "nullable"}
    return {"anyOf": [converted, {"type": "null"}]} if schema.get("nullable") else converted


@cache
def _validator(name):
    description = json.loads((Path(__file__).parents[1] / "data/openai-replies.json").read_text())
    schemas = description["components"]["schemas"]
    # It forbids some nulls that OpenAI really sends, and has no schema for a completion's chunks.
    completion = schemas["CreateCompletionResponse"]
    layout = completion["properties"]["choices"]["items"]["properties"]["logprobs"]["anyOf"][0]
    for field in ("token_logprobs", "top_logprobs"):
        column = layout["properties"][field]
        column["prefixItems"] = [{**column["items"], "nullable": True}]
    chunk = schemas["CompletionChunk"] = json.loads(json.dumps(completion))
    chunk["properties"]["choices"]["items"]["properties"]["finish_reason"]["nullable"] = True
    chunk["properties"]["usage"]["nullable"] = True
    root = {"$ref": f"#/components/schemas/{name}", **description}
    return jsonschema_rs.Draft202012Validator(_with_nulls(root))


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def parse(text, schema):
    data = json.loads(text, parse_constant=_refuse)
    _validator("ErrorResponse" if data.keys() == {"error"} else schema).validate(data)
    return data

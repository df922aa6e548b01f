def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def response_format(schema):
    named = {"name": "out", "strict": True, "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": named}}

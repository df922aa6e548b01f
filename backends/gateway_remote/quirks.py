"""What some servers need beyond a profile: their own spelling of a body, or its refusal."""

from collections.abc import Callable
from typing import Any

from gateway import RequestError, UnsupportedError
from gateway_remote.profiles import SAMPLERS

ANY_OBJECT = {"type": "object"}
ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
# By type, the keywords that llama.cpp enforces together. It passes over any other in silence.
ENFORCED: dict[object, list[set[str]]] = {
    None: [{"$ref"}, {"anyOf"}],
    "object": [{"properties", "required", "additionalProperties"}],
    "array": [{"items", "minItems", "maxItems"}],
    "string": [{"minLength", "maxLength"}],
    "integer": [{"minimum", "maximum"}, {"exclusiveMinimum", "exclusiveMaximum"}],
}


def _for_trtllm_serve(body: dict[str, Any]) -> None:
    # It would take OpenAI's wrapper for the schema, which any JSON fits.
    if "json_schema" in body.get("response_format", ()):
        body["response_format"] = {"type": "json", "schema": _schema_in(body)}


def _for_sglang(body: dict[str, Any]) -> None:
    if body.get("max_tokens") == 0:
        raise UnsupportedError("max_tokens", "the server generates at least one token")
    if body.get("echo") and body.get("logprobs") == 0:
        raise UnsupportedError("logprobs", "the server scores a prompt only if this is 1 or more")
    if body.get("ebnf") == "":
        raise RequestError("The grammar is empty.", param="guided_grammar")
    if (named := body.get("response_format", {}).get("json_schema")) is not None:
        # It needs a name, and for some models it does not enforce a schema that is not strict.
        named = {"name": "reply", **named, "schema": _schema_in(body), "strict": True}
        body["response_format"] = {"type": "json_schema", "json_schema": named}


def _for_ollama(body: dict[str, Any]) -> None:
    if (choice := body.pop("tool_choice", "auto")) not in ("auto", "none"):
        raise UnsupportedError("tool_choice", "the server cannot be made to call a tool")
    if body.pop("parallel_tool_calls", True) is False and choice == "auto":
        raise UnsupportedError("parallel_tool_calls", "the server cannot be held to one call")
    if choice == "none":
        del body["tools"]
    if "messages" in body:
        body["messages"] = [
            {"reasoning": it["reasoning_content"], **it} if "reasoning_content" in it else it
            for it in body["messages"]
        ]
    if "seed" in body:
        body["seed"] %= 2**31  # -1 asks for a random seed.
    body["top_p"] = max(body["top_p"], 1e-9)  # In completions it takes 0 for 1.


def _for_llama_server(body: dict[str, Any]) -> None:
    if body.get("messages", [{}])[-1].get("role") == "assistant":
        raise UnsupportedError("messages", "the server would continue the assistant's last one")
    if isinstance(choice := body.get("tool_choice"), dict):  # It would read any object as "auto".
        _narrow_tools(body, choice)
    _add_samplers(body)
    if "seed" in body:
        body["seed"] %= 2**32 - 1  # It has 32 bits, and all ones asks for a random seed.
    if body.get("response_format", {}).get("type", "text") != "text":
        _require_enforced(schema := _schema_in(body))
        # Without a schema, it drops the format.
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}


def _add_samplers(body: dict[str, Any]) -> None:
    """It runs only those that are listed. The order is the gateway's."""
    asked = [name for field, name in SAMPLERS.items() if field in body]
    first, *usual = body["samplers"]
    early = [name for name in asked if name in ("dry", "top_n_sigma")]
    body["samplers"] = [first, *early, *usual, *asked[len(early) :]]
    if "dry" in asked and body.get("dry_penalty_last_n", -1) < 0:
        body["dry_penalty_last_n"] = body["repeat_last_n"]


def _narrow_tools(body: dict[str, Any], choice: dict[str, Any]) -> None:
    subset = choice.get("allowed_tools") or {"mode": "required", "tools": [choice]}
    names = {each["function"]["name"] for each in subset["tools"]}
    body["tools"] = [each for each in body.get("tools", ()) if each["function"]["name"] in names]
    if names != {each["function"]["name"] for each in body["tools"]}:
        raise RequestError(
            "tool_choice: it names a tool that is not in `tools`.", param="tool_choice"
        )
    body["tool_choice"] = subset["mode"]
    if "function" in choice:
        body["parallel_tool_calls"] = False


def _schema_in(body: dict[str, Any]) -> Any:
    return body["response_format"].get("json_schema", {}).get("schema") or ANY_OBJECT


def _require_enforced(schema: Any) -> None:
    if not isinstance(schema, dict):
        return
    used, kind = schema.keys() - ANNOTATIONS - {"type"}, schema.get("type")
    groups = [{"enum"}, {"const"}, *ENFORCED.get(str(kind) if kind else None, ())]
    dropped = min((used - group for group in groups), key=len)
    parts = [schema.get(name, {}) for name in ("properties", "$defs", "definitions")]
    try:
        if not set(schema.get("required", ())) <= parts[0].keys():
            dropped = {"required"}
        inner = [each for part in parts for each in part.values()] + [*schema.get("anyOf", ())]
    except (TypeError, AttributeError):
        raise UnsupportedError("response_format", "the schema is not valid") from None
    if dropped:
        raise UnsupportedError("response_format", f"the server would not enforce {min(dropped)}")
    for each in (*inner, schema.get("items"), schema.get("additionalProperties")):
        _require_enforced(each)


QUIRKS: dict[str, Callable[[dict[str, Any]], None]] = {
    "llama_server": _for_llama_server,
    "ollama": _for_ollama,
    "sglang": _for_sglang,
    "trtllm_serve": _for_trtllm_serve,
}

"""Input items as a chat's messages."""

from typing import Any, TypeAlias

from gateway import RequestError

Json: TypeAlias = dict[str, Any]

INSTRUCTING = ("system", "developer")
TEXT_KEYS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}
THOUGHT_KEYS = {"reasoning_text": "text", "summary_text": "text"}


def read_input(instructions: str | None, items: str | list[Json]) -> list[Json]:
    messages: list[Json] = []
    if instructions:
        _add(messages, {"role": "system", "content": instructions})
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for at, item in enumerate(items):
        _add(messages, _read_item(item, f"input[{at}]"))
    return [message | {"content": "".join(message["content"])} for message in messages]


def refusal(param: str, problem: str, code: str | None = None) -> RequestError:
    return RequestError(f"{param}: {problem}.", param=param, code=code)


def _add(messages: list[Json], new: Json) -> None:
    """A turn's thinking, text and calls are several items, and one message."""
    texts = [new["content"]] if new["content"] else []  # They are joined once, at the end.
    last: Json = messages[-1] if messages else {"role": None}
    goes_on = "tool_calls" in new or not (last.get("content") or "reasoning_content" in new)
    if last["role"] == new["role"] == "assistant" and goes_on:
        last["content"] += texts
        if "tool_calls" in new:
            last.setdefault("tool_calls", []).extend(new["tool_calls"])
    elif len(messages) == 1 and last["role"] in INSTRUCTING and new["role"] in INSTRUCTING:
        last["content"] += ["\n\n", *texts]  # Many templates take only one.
    else:
        messages.append(new | {"content": texts})


def _read_item(item: Json, path: str) -> Json:
    def string(key: str) -> str:
        if not isinstance(value := item.get(key), str):
            raise refusal(f"{path}.{key}", "should be a string")
        return value

    match item.get("type") or "message":
        case "message":
            if string("role") not in ("user", "assistant", *INSTRUCTING):
                raise refusal(f"{path}.role", "should be user, assistant, system or developer")
            return {"role": item["role"], "content": _text(item, "content", path, TEXT_KEYS)}
        case "reasoning":
            key = "content" if item.get("content") else "summary"
            thought = _text(item, key, path, THOUGHT_KEYS) if item.get(key) else ""
            return {"role": "assistant", "content": "", "reasoning_content": thought}
        case "function_call":
            function = {"name": string("name"), "arguments": string("arguments")}
            call = {"id": string("call_id"), "type": "function", "function": function}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case "function_call_output":
            output = _text(item, "output", path, TEXT_KEYS)
            return {"role": "tool", "tool_call_id": string("call_id"), "content": output}
        case "item_reference":
            raise refusal(f"{path}.type", "this server stores nothing. Send the item itself")
    raise refusal(
        f"{path}.type", "should be message, reasoning, function_call or function_call_output"
    )


def _text(item: Json, key: str, path: str, keys: dict[str, str]) -> str:
    if isinstance(parts := item.get(key), str):
        return parts
    if not isinstance(parts, list):
        raise refusal(f"{path}.{key}", "should be a string or a list of parts")
    texts = []
    for at, part in enumerate(parts):
        text = part.get(keys.get(str(part.get("type")))) if isinstance(part, dict) else None
        if not isinstance(text, str):
            raise refusal(f"{path}.{key}[{at}]", f"only text is supported, as {' or '.join(keys)}")
        texts.append(text)
    return "\n".join(texts)

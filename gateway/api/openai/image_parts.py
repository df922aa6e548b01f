"""Reads the images and files in OpenAI's messages."""

from contextlib import suppress
from typing import Any

from gateway.errors import RequestError
from gateway.history import plain_part, unread_note
from gateway.media import Attachment, Image

# Qwen's clients send these, beside the URL or within its object.
SIZING = {"min_pixels", "max_pixels", "resized_height", "resized_width"}


def with_images(message: Any, at: int) -> Any:
    """A message of a body that has yet to be validated, with an `Attachment` for each such part."""
    if not isinstance(message, dict) or not isinstance(parts := message.get("content"), list):
        return message
    read = _read_result if message.get("role") in ("tool", "function") else _read
    own = [read(part, f"messages[{at}].content[{n}]") for n, part in enumerate(parts)]
    return {**message, "content": own}


def _read_result(part: Any, path: str) -> Any:
    with suppress(RequestError):
        if isinstance(read := _read(part, path), Attachment):
            return read
    match part:
        case {"type": str(kind)} if kind not in ("text", "refusal"):
            return {"type": "text", "text": unread_note(kind)}
    return part


def _read(part: Any, path: str) -> Any:
    match part:
        case {"type": "image_url", "image_url": inner} if asked := SIZING.intersection(
            part | inner if isinstance(inner, dict) else part
        ):
            raise Image(param=path).refusal(f"{min(asked)} is not supported. Resize the file")
        case {"type": "image_url", "image_url": str(url)}:
            return Image(url, path)
        case {"type": "image_url", "image_url": {"url": str(url), **rest}}:
            if (detail := rest.get("detail") or "auto") not in ("auto", "low", "high"):
                raise Image(param=path).refusal("its detail should be auto, low or high")
            return Image(url, path, detail)
        case {"type": "image_url"}:
            raise Image(param=path).refusal("it needs a string as its `image_url.url`")
        case {"type": "file", "file": dict()}:
            return plain_part(part, path)
    return part

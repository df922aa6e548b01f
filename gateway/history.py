"""Keeps a conversation going, whatever a client puts into its history or drops from it."""

import base64
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gateway.context import omit
from gateway.media import Attachment, Document, Image

PACKED = "gateway1:"


def unread_note(what: str) -> str:
    """Stands for a part of a tool's result. The user did not choose it, and cannot take it out."""
    omit(what)
    return f"[The result has a part of the type '{what[:64]}' here, which cannot be shown to you.]"


def plain_part(part: Mapping[str, Any], path: str) -> str | Attachment | None:
    """What a part of any API's plainly is. None if it is not text, an image or a file."""
    match part:
        case {"type": str(kind), "text": str(text)} if kind.endswith("text"):
            return text
        case {"image_url": str(url) | {"url": str(url)}}:
            return Image(url, path)
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return Image(url, path)
        case {"type": "image", "data": str(data)} | {
            "type": "image",
            "source": {"data": str(data)},
        }:
            return Image(f"data:;base64,{data}", path)
        case {"type": "file", "file": dict(file)} | ({"type": "input_file"} as file):
            name = str(file.get("filename") or "")
            return _document(
                path, name, file.get("file_id"), file.get("file_data") or file.get("file_url")
            )
        case {"type": "document", "source": {"type": "base64" | "file" | "url"} as source}:
            return _document(
                path, "", source.get("file_id"), source.get("data") or source.get("url")
            )
        case {"type": "input_image", "file_id": str(id)} | {
            "type": "image",
            "source": {"file_id": str(id)},
        }:
            return Document(path, file_id=id)
    return None


def _document(path: str, name: str, id: object, encoded: object) -> Document:
    id, encoded = (it if isinstance(it, str) else "" for it in (id, encoded))
    return Document(path, name, id, encoded)


def pack_reasoning(text: str) -> str:
    """For a field that clients send back unread. It is not secret."""
    return PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Empty for what another server made."""
    with suppress(ValueError):
        return base64.b64decode(packed[len(PACKED) :]).decode() if packed.startswith(PACKED) else ""
    return ""

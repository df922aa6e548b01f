"""Keeps a conversation going, whatever a client puts into its history or drops from it."""

import base64
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gateway.context import omit
from gateway.media import Image

PACKED = "gateway1:"


def unread_note(what: str) -> str:
    """Stands for a part of a tool's result. The user did not choose it, and cannot take it out."""
    omit(what)
    return f"[The result has a part of the type '{what[:64]}' here, which cannot be shown to you.]"


def plain_part(part: Mapping[str, Any], path: str) -> str | Image | None:
    """What a part of any API's plainly is. None if it is neither text nor an image."""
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
    return None


def pack_reasoning(text: str) -> str:
    """For a field that clients send back unread. It is not secret."""
    return PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Empty for what another server made."""
    with suppress(ValueError):
        return base64.b64decode(packed[len(PACKED) :]).decode() if packed.startswith(PACKED) else ""
    return ""

"""Keeps a conversation going, whatever a client puts into its history or drops from it."""

import base64
from contextlib import suppress

from gateway.context import omit

PACKED = "gateway1:"


def unread_note(what: str) -> str:
    """Stands for a part of a tool's result. The user did not choose it, and cannot take it out."""
    omit(what)
    return f"[The result has a part of the type '{what[:64]}' here, which cannot be shown to you.]"


def pack_reasoning(text: str) -> str:
    """For a field that clients send back unread. It is not secret."""
    return PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Empty for what another server made."""
    with suppress(ValueError):
        return base64.b64decode(packed[len(PACKED) :]).decode() if packed.startswith(PACKED) else ""
    return ""

"""Follows a schema's pointers into itself."""

from typing import Any
from urllib.parse import unquote


class References:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        # Beneath another base, a pointer would mean another place.
        self._pointers_hold = not any(map(_has_base, root.values()))

    def follow(self, reference: str) -> dict[str, Any] | bool | None:
        """None if it leads elsewhere, or to no schema."""
        start, *path = unquote(reference).split("/")
        target: Any = self._root
        for key in path:
            key = key.replace("~1", "/").replace("~0", "~")
            if isinstance(target, list):
                target = {str(index): each for index, each in enumerate(target)}
            target = target.get(key) if isinstance(target, dict) else None
        known = self._pointers_hold and start == "#" and isinstance(target, dict | bool)
        return target if known else None


def _has_base(part: object) -> bool:
    if not isinstance(part, dict):
        return isinstance(part, list) and any(map(_has_base, part))
    ids = (part.get("$id"), part.get("id"))
    return any(isinstance(id, str) and not id.startswith("#") for id in ids) or any(
        map(_has_base, part.values())
    )

"""Follows a schema's pointers into itself."""

from typing import Any

from gateway import follow_reference


class References:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        # Beneath another base, a pointer would mean another place.
        self._pointers_hold = not any(map(_has_base, root.values()))

    def follow(self, reference: str) -> dict[str, Any] | bool | None:
        """None if it leads elsewhere, or to no schema."""
        return follow_reference(self._root, reference) if self._pointers_hold else None


def _has_base(part: object) -> bool:
    if not isinstance(part, dict):
        return isinstance(part, list) and any(map(_has_base, part))
    ids = (part.get("$id"), part.get("id"))
    return any(isinstance(id, str) and not id.startswith("#") for id in ids) or any(
        map(_has_base, part.values())
    )

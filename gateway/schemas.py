"""JSON Schema's references, for the plugins that read schemas."""

from typing import Any

from referencing import Registry, Specification
from referencing.exceptions import Unresolvable


def follow_reference(root: dict[str, Any], reference: str) -> dict[str, Any] | bool | None:
    """The schema that a pointer such as `#/$defs/a` leads to. None if there is none in `root`."""
    resolver = Registry[Any]().resolver_with_root(Specification.OPAQUE.create_resource(root))
    try:
        target = resolver.lookup(reference).contents if reference.startswith("#") else None
    except (Unresolvable, ValueError, TypeError):  # The others are for a pointer into a scalar.
        return None
    return target if isinstance(target, dict | bool) else None

"""Tells whether an engine is installed, without importing it."""

from importlib.util import find_spec


def missing_extra(extra: str, *modules: str) -> str | None:
    if all(map(find_spec, modules)):
        return None
    return f"it needs the `{extra}` extra. In the project's folder, run pip install '.[{extra}]'"

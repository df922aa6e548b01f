"""Where plugins come from: the installed entry points, and the files that the settings name."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from gateway.errors import SettingError, StartupError, suggest


@dataclass(frozen=True)
class Found:
    origin: str
    """A distribution and its version, or a path."""
    load: Callable[[], object]
    section: Mapping[str, Any] | None = field(default_factory=dict)
    """None if the plugin is off."""


def discover(
    sections: Mapping[str, bool | dict[str, Any]], extra: Mapping[str, object]
) -> dict[str, Found]:
    found = _installed()
    for name in extra:
        found[name] = Found("given in Python", partial(extra.__getitem__, name))
    for name, section in sections.items():
        given = {**section} if isinstance(section, dict) else {} if section else None
        is_a_file = bool(given and re.search(r"\.py(:|$)", str(given.get("path"))))
        if name in found and not is_a_file:
            found[name] = replace(found[name], section=given)
        elif given and "path" in given:
            path = str(given.pop("path"))
            found[name] = Found(path, partial(_load_file, name, path), given)
        else:
            problem = f"no such plugin is installed, and it has no `path`. {suggest(name, found)}"
            raise SettingError(("plugins", name), problem)
    return dict(sorted(found.items()))


def _installed() -> dict[str, Found]:
    found, targets = {}, dict[str, str]()
    describe = cache(lambda dist: f"{dist.name} {dist.version}")  # Each parses the metadata again.
    for entry in entry_points(group="gateway"):
        if (first := targets.setdefault(entry.name, entry.value)) != entry.value:
            raise StartupError(f"Two plugins are called '{entry.name}': {first} and {entry.value}.")
        origin = describe(entry.dist) if entry.dist else entry.value
        found[entry.name] = Found(origin, entry.load)
    return found


def _load_file(name: str, target: str) -> object:
    """`file.py` is the module, and `file.py:Name` is that name in it."""
    stem, colon, attribute = target.rpartition(".py:")
    path = Path(os.path.expanduser(f"{stem}.py" if colon else target))
    spec = spec_from_file_location(f"gateway_file_{name}", path)
    if not path.is_file() or not spec or not spec.loader:
        raise SettingError(("plugins", name, "path"), f"there is no Python file at {path}.")
    # pydantic and dataclasses look a class's module up there.
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, attribute) if colon else module

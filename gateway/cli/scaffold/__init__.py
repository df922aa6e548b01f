"""`gateway new-plugin`: writes the tutorial's package under another name."""

import keyword
import re
from collections.abc import Container
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

from gateway.errors import StartupError

FILES = {"pyproject": "pyproject.toml", "plugin": "$module.py", "test": "test_$module.py"}


def write_plugin(name: str, taken: Container[str]) -> Path:
    """Makes the folder `name`, and returns it."""
    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name):
        raise StartupError(f"'{name}': a name has lower-case letters, digits, '-' and '_'.")
    module = name.replace("-", "_")
    if keyword.iskeyword(module) or find_spec(module):
        raise StartupError(f"'{module}' means something in Python already. Choose another name.")
    if module in taken:
        raise StartupError(f"A plugin or a request field is called '{module}' already.")
    names = {
        "module": module,
        "project": name.replace("_", "-"),
        "Class": module.title().replace("_", "") + "Plugin",
    }
    folder = Path(name)
    try:
        folder.mkdir()
        for template, file in FILES.items():
            text = files(__name__).joinpath(f"{template}.txt").read_text()
            (folder / Template(file).substitute(names)).write_text(Template(text).substitute(names))
    except OSError as error:
        raise StartupError(f"{error.filename}: {error.strerror}.") from error
    return folder

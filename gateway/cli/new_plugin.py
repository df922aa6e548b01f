"""`gateway new-plugin`: writes the tutorial's package under another name."""

import keyword
import re
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Container
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

from gateway.api.body import BOOKKEEPING
from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.cli.flags import Commands
from gateway.core import Core
from gateway.errors import StartupError
from gateway.settings.sources import Sources

FILES = {"pyproject": "pyproject.toml", "plugin": "$module.py", "test": "test_$module.py"}


def add_parser(commands: Commands) -> ArgumentParser:
    parser = commands.add_parser("new-plugin", help="write a plugin's package, to start from")
    parser.add_argument("name", metavar="NAME", help="of the plugin, and of its new folder")
    return parser


def run(flags: Namespace) -> int:
    gateway = Core(Sources({}).settings())
    taken = {*BOOKKEEPING, *ChatRequest.model_fields, *CompletionRequest.model_fields}
    taken.update(
        gateway.plugins.known_fields,
        gateway.plugins.found,
        *(each.owners for each in gateway.fields.values()),
    )
    folder, python = _write_plugin(flags.name, taken), shlex.quote(sys.executable)
    print(f"Wrote {folder}/. To install it and run its tests:")
    print(f"  {python} -m pip install --editable ./{folder} pytest openai")
    print(f"  {python} -m pytest {folder}")
    return 0


def _write_plugin(name: str, taken: Container[str]) -> Path:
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
            text = files("gateway.cli").joinpath("templates", f"{template}.txt").read_text()
            (folder / Template(file).substitute(names)).write_text(Template(text).substitute(names))
    except OSError as error:
        raise StartupError(f"{error.filename}: {error.strerror}.") from error
    return folder

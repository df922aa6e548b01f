"""What has been released must last. `tests/data/public-api.txt` lists it: only add to that file.

`python -m tests.test_public_api` prints the list as the code has it now.
"""

import ast
import dataclasses
import inspect
import re
import textwrap

from pydantic import BaseModel

import gateway
import gateway.testing
from gateway import hookspecs
from gateway.api.app import create_app
from gateway.cli import parse_arguments
from gateway.pipeline.config import ModelConfig
from gateway.pipeline.tokens import TextCodec, TokenModel
from gateway.plugins.discovery import discover
from gateway.plugins.manager import HOOKS
from gateway.settings.schema import Settings
from gateway.settings.section import _subsections
from gateway.testing.serving import make_gateway
from tests.support.pages import page

COMMANDS = [
    *("serve", "chat", "batch --input A --output B", "pull", "models", "rm NAME"),
    *("config", "doctor", "check", "plugins", "new-plugin NAME"),
]
# Nobody but the core makes these, so their constructors may change.
HANDED_OUT = {
    "Branch",
    "Exchange",
    "Model",
    "Outcome",
    "Penalties",
    "Reply",
    "Search",
    "TextCodec",
    "TokenModel",
}


def parameters(function, optional=()):
    each = inspect.signature(function).parameters.values()
    bare = (
        it.replace(annotation=it.empty, default=it.empty if it.default is it.empty else ...)
        for it in each
        if it.name not in ("self", "cls", *optional)
    )
    return str(inspect.Signature(list(bare))).replace("Ellipsis", "...")


def members(kind):
    source = textwrap.dedent(inspect.getsource(kind))
    [node] = ast.parse(source).body
    declared = (it.target.id for it in node.body if isinstance(it, ast.AnnAssign))
    names = {*vars(kind), *declared, *re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", source)}
    for name in names - set(vars(BaseModel)):
        if not name.startswith("_"):
            value = getattr(kind, name, None)
            yield name + (parameters(value) if inspect.isfunction(value) else "")


def python_names():
    modules = (gateway, gateway.testing)
    named = {f"{it.__name__}.{name}": getattr(it, name) for it in modules for name in it.__all__}
    named |= {"Pipeline.tokenizer": TextCodec, "Pipeline.model": TokenModel}
    named |= {"Pipeline.model.config": ModelConfig}
    for name, value in named.items():
        if inspect.isclass(value):
            has_own = "__init__" in vars(value) or dataclasses.is_dataclass(value)
            is_made = has_own and value.__name__ not in HANDED_OUT and name.startswith("gateway")
            # These can be added without breaking a caller, and are listed among the members.
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            named = [
                it.name
                for it in fields
                if it.kw_only and (it.default, it.default_factory) != (dataclasses.MISSING,) * 2
            ]
            yield name + (parameters(value.__init__, named) if is_made else "")
            yield from (f"{name}.{member}" for member in members(value))
        else:
            yield name + (parameters(value) if inspect.isfunction(value) else "")


def keys(model, path):
    for name in model.model_fields:
        yield f"key {path}{name}"
    for name, inner in _subsections(model).items():
        yield from keys(inner, f"{path}{name}.")


def surface():
    found = discover({}, {}).items()
    others = {name: False for name, it in found if not it.origin.startswith("pluggable-gateway ")}
    core = make_gateway({"models": {"m": {"source": "m"}}, "plugins": others}, {})
    for command in COMMANDS:
        flags = vars(parse_arguments(command.split())).keys() - {"command", "is_quiet"}
        yield from (f"command {command.split()[0]}: {name}" for name in flags)
    yield from python_names()
    yield from (f"hook {name}{parameters(getattr(hookspecs, name))}" for name in HOOKS)
    yield from keys(Settings, "")
    for name, backend in core.backends.items():
        yield from keys(backend.options, f"options({name}).")
    for name in core.plugins.found.keys() - others:
        yield f"key plugins.{name}"
    for name, settings in core.plugins.settings.items():
        yield from keys(type(settings), f"plugins.{name}.")
    for path, methods in create_app(core).openapi()["paths"].items():
        for method, operation in methods.items():
            yield f"route {method.upper()} {path}"
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from (f"field {path} {name}" for name in content["schema"]["properties"])


def test_the_public_surface_is_the_recorded_one():
    assert sorted(surface()) == page("tests/data/public-api.txt").splitlines()


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")

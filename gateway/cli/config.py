"""`gateway config`"""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

import yaml
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from gateway.cli.flags import CONFIG_FLAGS, Commands, configured
from gateway.core import Core

HIDDEN = "**********"
SECRET_NAME = re.compile(
    r"(^|[_-]|(?i:api)|(?<=[a-z])(?=[A-Z]))"
    r"(?i:(?<!per_)keys?|secrets?|passw(or)?d|token|auth(orization)?|credentials?|cookie)$"
)
# A URL's password and query.
SECRET_IN_URL = re.compile(r"(?<=://)[^/?#]*(?=@)|(?<=[?&])[^#]+")


def add_parser(commands: Commands) -> ArgumentParser:
    parser = commands.add_parser(
        "config", parents=[CONFIG_FLAGS], help="check the settings and print them, without secrets"
    )
    parser.add_argument("file", nargs="?", metavar="FILE", help="the same as --config")
    return parser


def run(flags: Namespace) -> int:
    from gateway.api.app import create_app

    flags.config = flags.file or flags.config
    with configured(flags) as gateway:
        create_app(gateway)
        print(_effective_settings(gateway), end="")
    return 0


def _effective_settings(gateway: Core) -> str:
    settings: dict[str, Any] = gateway.settings.model_dump(mode="json")
    settings["server"]["ray"] = _hidden(settings["server"]["ray"])
    for plan in (each.plan for each in gateway.models):
        model = settings["models"][plan.name]
        model["source"] = _hidden(model["source"])
        model["options"] = _hidden(plan.candidates.effective_options())
    plugins = gateway.plugins
    settings["plugins"] = {
        name: _hidden(plugins.settings.get(name, {})) or found.section is not None
        for name, found in plugins.found.items()
    }
    for name, section in gateway.settings.plugins.items():
        if isinstance(section, dict) and "path" in section:
            own = settings["plugins"][name]
            settings["plugins"][name] = {"path": section["path"], **({} if own is True else own)}
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _hidden(value: Any, is_secret: bool = False) -> Any:
    """Beside those that are declared secret, it hides the values whose names say so."""
    if isinstance(value, BaseModel):
        value = value.model_dump(by_alias=True)
    if isinstance(value, Mapping):
        return {
            key: _hidden(each, is_secret or bool(SECRET_NAME.search(str(key))))
            for key, each in value.items()
        }
    if isinstance(value, list | tuple | set):
        return [_hidden(each, is_secret) for each in value]
    if is_secret and value is not None:
        return HIDDEN
    value = to_jsonable_python(value, serialize_unknown=True)
    return SECRET_IN_URL.sub(HIDDEN, value) if isinstance(value, str) and "://" in value else value

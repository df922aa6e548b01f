"""Loads one app's plugins, and calls their hooks so that each result and error has an owner."""

import inspect
import os
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import pluggy
from pydantic import BaseModel

from gateway import hookspecs
from gateway.errors import SettingError, StartupError, suggest
from gateway.features import KnownField
from gateway.plugins.attribution import attribute_errors
from gateway.plugins.discovery import Found, discover
from gateway.settings.section import Section, validate_section

Sections: TypeAlias = Mapping[str, bool | dict[str, Any]]
PLUGIN_API_VERSION = 2
"""It rises with each release that adds to what plugins can use."""
DIALECTS = ("chat", "completions")
HOOKS = [name for name in vars(hookspecs) if name.startswith("gateway_")]


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> pluggy.HookimplOpts | None:
        """pluggy would inspect all that a module imports, which takes most of a start."""
        if inspect.ismodule(plugin) and not inspect.isroutine(vars(plugin).get(name)):
            return None
        return super().parse_hookimpl_opts(plugin, name)


class Plugins:
    """A plugin is a module, an object, or a class, which is instantiated once for each app.

    A class with a pydantic model as its `Settings` is passed its YAML section, validated.
    """

    def __init__(self, sections: Sections, extra: Mapping[str, object]) -> None:
        self._manager = _Manager("gateway")
        self._manager.add_hookspecs(hookspecs)
        self.settings: dict[str, BaseModel] = {}
        self.found = discover(sections, extra)
        # pluggy calls the last registered first, so this makes the order alphabetical.
        for name, found in reversed(self.found.items()):
            if found.section is not None:
                with starting(name):
                    self._register(name, _import(found), found.section)

    @cached_property
    def known_fields(self) -> dict[str, KnownField]:
        tables = (table for _, table in self.gather("gateway_known_fields"))
        return {name: known for table in tables for name, known in table.items()}

    def gather(self, hook: str, **arguments: object) -> Iterator[tuple[str, Any]]:
        """Call a start-up hook: each plugin's name, with its result if it has one."""
        for implementation in self.implementations(hook):
            with starting(implementation.plugin_name):
                result = _call(implementation, arguments)
            if result is not None:
                yield implementation.plugin_name, result

    async def ask(self, hook: str, **arguments: object) -> list[tuple[str, Any]]:
        """Call a request hook: each plugin's name, with its result if it has one."""
        answers = []
        for implementation in self.implementations(hook):
            result = await ask_one(implementation, **arguments)
            if result is not None:
                answers.append((implementation.plugin_name, result))
                if getattr(self._manager.hook, hook).spec.opts["firstresult"]:
                    break
        return answers

    def implementations(self, hook: str) -> list[pluggy.HookImpl]:
        return list(reversed(getattr(self._manager.hook, hook).get_hookimpls()))

    def can_reload(self, name: str, old: Sections, new: Sections) -> bool:
        if name not in self.settings or "gateway_reload" not in self.hooks_of(name):
            return False
        is_same = _section(old, name).get("path") == _section(new, name).get("path")
        return new.get(name) is not False and is_same

    @contextmanager
    def reconfiguring(self, old: Sections, new: Sections) -> Iterator[None]:
        """Gives plugins their changed settings, and their earlier ones again after an error."""
        with ExitStack() as undo:
            for hook in self.implementations("gateway_reload"):
                if old.get(name := hook.plugin_name) != new.get(name):
                    section = {key: it for key, it in _section(new, name).items() if key != "path"}
                    earlier = self.settings[name]
                    self._reload(hook, _validated(type(earlier), section, name))
                    undo.callback(self._reload, hook, earlier)
            yield
            undo.pop_all()

    def _reload(self, hook: pluggy.HookImpl, settings: BaseModel) -> None:
        with starting(hook.plugin_name):
            _call(hook, {"settings": settings})
        self.settings[hook.plugin_name] = settings

    def hooks_of(self, name: str) -> list[str]:
        callers = self._manager.get_hookcallers(self._manager.get_plugin(name))
        return [caller.name for caller in callers or ()]

    def _register(self, name: str, plugin: Any, section: Mapping[str, Any]) -> None:
        if (needed := getattr(plugin, "NEEDS_PLUGIN_API", 1)) > PLUGIN_API_VERSION:
            raise StartupError(
                f"it needs version {needed} of the plugin API, and this gateway has version "
                f"{PLUGIN_API_VERSION}. Upgrade the gateway."
            )
        is_class: bool = inspect.isclass(plugin)
        declared = getattr(plugin, "Settings", None) if is_class else None
        if declared:
            self.settings[name] = _validated(declared, section, name)
        if is_class:
            plugin = plugin(self.settings[name]) if declared else plugin()
        self._manager.register(plugin, name)
        self._check_hooks(name, plugin)
        if not declared:
            _validated(Section, section, name)

    def _check_hooks(self, name: str, plugin: object) -> None:
        """Finds the slips that would leave a plugin loaded and doing nothing."""
        hooks = self.hooks_of(name)
        for hook in hooks:
            if hook not in HOOKS:
                raise StartupError(f"no hook is called {hook}. {suggest(hook, HOOKS)}")
            for implementation in self.implementations(hook):
                if implementation.plugin is plugin:
                    _check_signature(hook, implementation)
        for hook in HOOKS:
            if hasattr(plugin, hook) and hook not in hooks:
                raise StartupError(f"{hook} lacks its @hookimpl.")
        if not hooks:
            raise StartupError(
                "it has no hooks. If a class has them, add `:ClassName` to its path."
            )


def _section(sections: Sections, name: str) -> Mapping[str, Any]:
    return section if isinstance(section := sections.get(name), dict) else {}


def _import(found: Found) -> object:
    try:
        return found.load()
    except SystemExit as exit:
        raise StartupError(f"it exits when imported, with {exit.code!r}.") from None


def _check_signature(hook: str, implementation: pluggy.HookImpl) -> None:
    offered = inspect.signature(getattr(hookspecs, hook)).parameters
    if implementation.wrapper or implementation.hookwrapper:
        raise StartupError(f"{hook} cannot be a hook wrapper.")
    is_awaited = not offered.keys().isdisjoint({"generation", "document", "file_id"})
    if inspect.iscoroutinefunction(implementation.function) and not is_awaited:
        raise StartupError(f"{hook} cannot be async.")
    for name, parameter in inspect.signature(implementation.function).parameters.items():
        needs_a_value = name in offered or parameter.default is parameter.empty
        if needs_a_value and name not in implementation.argnames:  # pluggy would not pass it.
            raise StartupError(f"{hook} must take '{name}' plainly, with no default and no `*`.")


def _validated(model: type[BaseModel], section: Mapping[str, Any], name: str) -> BaseModel:
    return validate_section(model, section, ("plugins", name))


async def ask_one(implementation: pluggy.HookImpl, **arguments: object) -> Any:
    with attribute_errors(plugin_label(implementation.plugin_name)):
        result = _call(implementation, arguments)
        return await result if inspect.isawaitable(result) else result


def plugin_label(name: str) -> str:
    return f"The plugin '{name}'"


@contextmanager
def starting(name: str) -> Iterator[None]:
    """Makes whatever a plugin raises at start-up an error that names it."""
    try:
        yield
    except SettingError:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, StartupError) else f"{error!r}{_place(error)}"
        raise StartupError(f"The plugin '{name}' cannot start: {cause}") from error


def _place(error: Exception) -> str:
    """The last line to run outside Python and the core, since start-up errors show no traceback."""
    libraries = (str(Path(__file__).parents[1]) + os.sep, sysconfig.get_path("stdlib"), "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    return f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""


def _call(implementation: pluggy.HookImpl, arguments: Mapping[str, object]) -> Any:
    return implementation.function(*(arguments[name] for name in implementation.argnames))

"""Finds one app's plugins, and calls their hooks so that each result and error has an owner."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from gateway import hookspecs
from gateway.blame import blame
from gateway.errors import SettingError, StartupError, suggest
from gateway.settings.section import Section, validate_section


class Plugins:
    """A plugin is a module, an object, or a class, which is instantiated once for each app.

    A class with a pydantic model as its `Settings` is passed its YAML section, validated.
    """

    def __init__(
        self, sections: Mapping[str, bool | dict[str, Any]], extra: Mapping[str, object]
    ) -> None:
        self._manager = pluggy.PluginManager("gateway")
        self._manager.add_hookspecs(hookspecs)
        found = {**_installed(), **extra}
        for name in sections.keys() - found.keys():
            raise SettingError(("plugins", name), f"no such plugin. {suggest(name, found)}")
        # pluggy calls the last registered first, so this makes the order alphabetical.
        for name in sorted(found, reverse=True):
            section = sections.get(name, True)
            if section is not False:
                with starting(name):
                    self._register(name, found[name], {} if section is True else section)

    def gather(self, hook: str, **arguments: object) -> Iterator[tuple[str, Any]]:
        """Call a start-up hook: each plugin's name, with its result if it has one."""
        for implementation in self.implementations(hook):
            with starting(implementation.plugin_name):
                result = _call(implementation, arguments)
            if result is not None:
                yield implementation.plugin_name, result

    async def ask(self, hook: str, **arguments: object) -> list[tuple[str, Any]]:
        """Call a request hook: who to blame for each result, and the result."""
        answers = []
        for implementation in self.implementations(hook):
            result = await ask_one(implementation, **arguments)
            if result is not None:
                answers.append((_culprit(implementation), result))
                if getattr(self._manager.hook, hook).spec.opts["firstresult"]:
                    break
        return answers

    def implementations(self, hook: str) -> list[pluggy.HookImpl]:
        return list(reversed(getattr(self._manager.hook, hook).get_hookimpls()))

    def _register(self, name: str, plugin: Any, section: dict[str, Any]) -> None:
        if isinstance(plugin, EntryPoint):
            plugin = plugin.load()
        is_class: bool = inspect.isclass(plugin)
        declared = getattr(plugin, "Settings", None) if is_class else None
        settings = validate_section(declared or Section, section, ("plugins", name))
        if is_class:
            plugin = plugin(settings) if declared else plugin()
        self._manager.register(plugin, name)
        for caller in self._manager.get_hookcallers(plugin) or ():
            hooks = [hook for hook in vars(hookspecs) if hook.startswith("gateway_")]
            if not caller.has_spec():
                raise StartupError(
                    f"no hook is called {caller.name}. {suggest(caller.name, hooks)}"
                )
            if any(each.wrapper or each.hookwrapper for each in caller.get_hookimpls()):
                raise StartupError(f"{caller.name} cannot be a hook wrapper.")


async def ask_one(implementation: pluggy.HookImpl, **arguments: object) -> Any:
    with blame(_culprit(implementation)):
        result = _call(implementation, arguments)
        return await result if inspect.isawaitable(result) else result


def _culprit(implementation: pluggy.HookImpl) -> str:
    return f"The plugin '{implementation.plugin_name}'"


@contextmanager
def starting(name: str) -> Iterator[None]:
    """Makes whatever a plugin raises at start-up an error that names it."""
    try:
        yield
    except SettingError:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, StartupError) else repr(error)
        raise StartupError(f"The plugin '{name}' cannot start: {cause}") from error


def _call(implementation: pluggy.HookImpl, arguments: Mapping[str, object]) -> Any:
    return implementation.function(*(arguments[name] for name in implementation.argnames))


def _installed() -> dict[str, EntryPoint]:
    found: dict[str, EntryPoint] = {}
    for entry in entry_points(group="gateway"):
        if (first := found.setdefault(entry.name, entry)).value != entry.value:
            raise StartupError(
                f"Two plugins are called '{entry.name}': {first.value} and {entry.value}."
            )
    return found

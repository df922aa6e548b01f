"""Reads the YAML file, and remembers the line of every key."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from gateway.errors import KeyPath, StartupError, spell_path

# Without a name, it has matched only the start of something else.
VARIABLE = re.compile(r"\$\{(?:(?P<name>\w+)(?::-(?P<default>(?:(?!\$\{)[^}])*))?\})?")
# Templates, stop strings and patterns have their own uses for `${`.
MODELS_TEXT = {"chat_template", "defaults"}
NO_BREAK = "\N{NO-BREAK SPACE}".encode()
MERGE_TAG = "tag:yaml.org,2002:merge"


class ConfigFile:
    def __init__(self, path: Path) -> None:
        self.origins: dict[KeyPath, str] = {(): str(path)}
        self.variables: set[str] = set()
        """Those that the file reads with `${NAME}`."""
        self._path = path
        try:
            # Given bytes, the parser works out the encoding from a byte-order mark.
            loader = yaml.SafeLoader(path.read_bytes())
            root = loader.get_single_node()
            self._index(root, ())
            data = self._expand(loader.construct_document(root), ()) if root else None
        except OSError as error:
            raise StartupError(f"{path}: {error.strerror}.") from error
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            hint = " It has a no-break space." if NO_BREAK in path.read_bytes() else ""
            raise StartupError(f"{path}{line}: not valid YAML: {error.problem}.{hint}") from error
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise StartupError(f"{path}: not valid YAML in UTF-8 or UTF-16: {error}") from error
        # An empty file is more likely a failed copy than a wish for a server with no keys.
        if not isinstance(data, dict):
            raise StartupError(f"{path}: should be a mapping, with keys such as 'models'.")
        self.data: dict[str, Any] = data

    def _index(self, node: yaml.Node | None, path: KeyPath) -> None:
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._index(item, (*path, index))
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if key.tag == MERGE_TAG:
                    continue
                # A key is a name, even one that looks like `1.5` or `on`.
                key.tag = "tag:yaml.org,2002:str"
                inner = (*path, str(key.value))
                origin = f"{self._path}, line {key.start_mark.line + 1}"
                if inner in self.origins:
                    raise StartupError(f"{origin}: {spell_path(inner)}: this key is repeated.")
                self.origins[inner] = origin
                self._index(value, inner)

    def _expand(self, value: Any, path: KeyPath) -> Any:
        """Runs after parsing, so that a variable's value is never read as YAML."""
        if isinstance(value, dict):
            # A key with nothing after it is absent, but a model that has been named is not.
            if path == ("models",):
                value = {name: model or {} for name, model in value.items()}
            # Nor is a key's list of models, or deleting its last line would allow them all.
            if path == ("server", "api_keys") and value.get("models", ()) is None:
                value = value | {"models": []}
            present = {key: item for key, item in value.items() if item is not None}
            return {key: self._expand(item, (*path, key)) for key, item in present.items()}
        if isinstance(value, list):
            return [self._expand(item, path) for item in value]
        if isinstance(value, str):
            return VARIABLE.sub(lambda found: self._substitute(found, path), value)
        return value

    def _substitute(self, found: re.Match[str], path: KeyPath) -> str:
        name, default = found["name"], found["default"]
        if not name:
            if path[:1] == ("models",) and MODELS_TEXT.intersection(path[2:3]):
                return found[0]
            # The value is not quoted, since it may be a secret.
            raise self._error(path, "`${` must begin `${NAME}` or `${NAME:-default}`")
        self.variables.add(name)
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            raise self._error(path, f"the variable {name} is not set")
        return os.environ[name]

    def _error(self, path: KeyPath, problem: str) -> StartupError:
        return StartupError(f"{self.origins.get(path, self._path)}: {spell_path(path)}: {problem}.")

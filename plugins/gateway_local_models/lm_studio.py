"""LM Studio's models, which lie in `publisher/repository/`, under the names that it gives them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gateway import LocalModel, StartupError
from gateway_common.gguf_names import tag_of
from gateway_common.sources import read_json
from gateway_local_models.folders import models_under, size_of

HOMES = (".lmstudio", ".cache/lm-studio")
PACKAGING = re.compile(r"-(gguf|mlx)\b|-\dbit$")


def models() -> Iterator[LocalModel]:
    if not (root := _folder()):
        return
    by_name = defaultdict[str, list[Path]](list)
    for path in models_under(root):
        repository = path.relative_to(root).parts[:2][-1].removesuffix(".gguf")
        by_name[PACKAGING.sub("", repository.lower())].append(path)
    for name, paths in by_name.items():
        files = [path.name for path in paths]
        for path in paths:
            whole = path.relative_to(root).as_posix()
            tag = tag_of(path.name, files) if files.count(path.name) == 1 else whole
            tagged = f"{name}@{tag.lower()}"
            own, other = (name, tagged) if len(paths) == 1 else (tagged, name)
            yield LocalModel(own, str(path), "LM Studio", size_of(path), aliases=(other, whole))


def _folder() -> Path | None:
    """Its user may have moved its home, and the models apart from that."""
    homes = [Path.home() / each for each in HOMES]
    with suppress(OSError, UnicodeError):
        pointer = Path.home() / ".lmstudio-home-pointer"
        homes.insert(0, Path(pointer.read_text(encoding="utf-8-sig").strip()))
    for home in homes:
        with suppress(OSError, StartupError):
            moved = read_json(home / "settings.json", optional=True).get("downloadsFolder")
            for folder in (Path(str(moved)), home / "models"):
                if folder.is_absolute() and folder.is_dir():
                    return folder
    return None

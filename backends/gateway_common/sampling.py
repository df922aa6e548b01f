"""The sampling settings that a checkpoint's publisher recommends."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def publishers_sampling(folder: Path) -> dict[str, float]:
    with suppress(OSError, ValueError, AttributeError):  # The file is optional.
        return sampling_in(json.loads((folder / "generation_config.json").read_bytes()))
    return {}


def sampling_in(config: Mapping[str, Any]) -> dict[str, float]:
    found = {name: config[name] for name in NAMES if config.get(name) is not None}
    return found | ({"temperature": 0} if config.get("do_sample") is False else {})

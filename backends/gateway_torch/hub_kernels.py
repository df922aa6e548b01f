"""Keeps transformers from running kernels from the hub, unless remote code is trusted."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from gateway import SettingError

SWITCH = "USE_HUB_KERNELS"
# These need no other package. For the rest, transformers may fetch one.
OWN_ATTENTION = (None, "eager", "sdpa", "flex_attention")

_library: Any = import_module("transformers.integrations.hub_kernels")
_fetch = getattr(_library, "get_kernel_hub", None)


@contextmanager
def hub_kernels(*, are_trusted: bool) -> Iterator[None]:
    """For a load, whose first passes fetch all that the model uses. Afterwards none is fetched."""
    # Some quantised formats and models pay the switch no heed.
    _library.get_kernel_hub = _fetch if are_trusted else _refuse
    os.environ[SWITCH] = "YES" if are_trusted else "NO"
    try:
        yield
    finally:
        _library.get_kernel_hub = _refuse
        os.environ[SWITCH] = "NO"


def _refuse(name: str, **_: object) -> None:
    problem = f"the model needs the code of {name}, from the hub. Set this to true to run it."
    raise SettingError(("options", "trust_remote_code"), problem)

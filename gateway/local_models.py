"""A model that is on this machine's disk, as a plugin reports it."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any


@dataclass(frozen=True)
class LocalModel:
    name: str
    """The one that its owner knows it by."""
    source: str
    store: str
    """Whose it is, such as "Ollama"."""
    size: int
    _: KW_ONLY
    aliases: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Further keys of a model in the YAML file. The user's own come before them."""
    chat_template: str | None = None
    """For a model whose files have none."""
    notes: tuple[str, ...] = ()
    """Sentences that name what its store asks for, and the gateway does not apply."""

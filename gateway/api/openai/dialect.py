"""What the generating routes share: a body becomes generations, and their deltas become choices."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeAlias

from gateway.api.body import BodyT
from gateway.events import Delta
from gateway.generation import AnyPrompt, Generation

Json: TypeAlias = dict[str, Any]


class Dialect(ABC, Generic[BodyT]):
    name: ClassVar[str]
    path: ClassVar[str]
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    body: type[BodyT]

    @abstractmethod
    def prompts(self, body: BodyT) -> Sequence[AnyPrompt]: ...

    def count(self, body: BodyT) -> int:
        """Of its prompts, without making them."""
        return 1

    def generations(self, body: BodyT, fields: Mapping[str, Any]) -> list[Generation]:
        shared = Generation("", body.model, body.sampling(), self.name, fields)
        shared = replace(shared, stream=body.stream, cache_scope=body.cache_salt)
        return [replace(shared, prompt=prompt) for prompt in self.prompts(body)]

    @abstractmethod
    def content(self, delta: Delta) -> Json:
        """Where the text goes in a streamed choice."""

    def opening(self) -> Json | None:
        """What each streamed choice begins with."""
        return None

    def whole(self, choice: Json) -> Json:
        """A choice of a whole reply, from its chunks joined together."""
        return choice

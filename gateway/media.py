"""Pictures, documents and sound, and what a runner supplies to turn them into rows of a prompt."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gateway.errors import RequestError


@dataclass(frozen=True)
class Image:
    """A part of a message's content. By the time that hooks see it, it has its `data`."""

    url: str = field(default="", repr=False)
    param: str = ""
    """Its path in the request, for errors."""
    detail: Literal["auto", "low", "high"] = "auto"
    data: bytes = field(default=b"", repr=False)
    """The bytes of its file."""
    is_result: bool = field(default=False, kw_only=True)
    """In a tool's result. If the model cannot read it, it is told so, and the request goes on."""
    origin: str = field(default="", kw_only=True)
    """For errors, if the client did not send it as an image: "page 2 is a scan"."""

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        return cls(data=Path(path).read_bytes())

    def refusal(self, problem: str, code: str = "invalid_image") -> RequestError:
        return _refusal(
            self.param, f"{self.origin}, and {problem}" if self.origin else problem, code
        )


@dataclass(frozen=True)
class Document:
    """A file among a message's parts. By the time that hooks see it, it has its `data`."""

    param: str = ""
    name: str = ""
    file_id: str = ""
    encoded: str = field(default="", repr=False)
    """Base64, bare or as a `data:` URL."""
    data: bytes = field(default=b"", repr=False)
    is_result: bool = False
    """In a tool's result. If it cannot be read, the model is told so, and the request goes on."""

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        return cls(name=Path(path).name, data=Path(path).read_bytes())

    def refusal(self, problem: str, code: str = "invalid_file") -> RequestError:
        return _refusal(self.param, problem, code)


Attachment: TypeAlias = Image | Document


def _refusal(param: str, problem: str, code: str) -> RequestError:
    error = RequestError(f"{param}: {problem}.", param=param, code=code)
    error.is_clients_spelling = True
    return error


@dataclass(frozen=True, eq=False)
class Tile:
    """A run of rows that the encoder makes in one go. They take the place of tokens."""

    length: int
    is_bidirectional: bool = False
    """Its rows attend to each other, so one pass must have them all."""
    positions: NDArray[np.int32] | None = None
    """For the runner's own use, where rows have coordinates in place of consecutive positions."""


@dataclass(frozen=True)
class SplitImage:
    parts: Sequence[Tile | Sequence[int]]
    """The tiles, with the tokens that go around and between them."""
    encode: Callable[[int], NDArray[np.float32]]
    """From the index of a tile among `parts` to its rows. It is called on the engine's thread."""


class Vision(ABC):
    placeholder: str | None = None
    """What the chat template writes for a part of the type `image`, which the parts then replace.

    With None, the template is given plain text, and the parts go where the image was in that.
    """

    @abstractmethod
    def split(self, pixels: NDArray[np.uint8], adapter: str | None) -> SplitImage:
        """`pixels` is (height, width, RGB), and `adapter` may have layers in the encoder.

        Calls come one at a time, beside the engine's.
        """


@dataclass(frozen=True, eq=False)
class Speech:
    """A prompt that begins with a stretch of sound."""

    RATE: ClassVar = 16_000

    samples: NDArray[np.float32] = field(repr=False)
    """One channel, with `RATE` samples a second."""
    context: str = field(default="", repr=False)
    """Text to bear in mind, such as what was said before."""
    ids: tuple[int, ...] = field(default=(), repr=False)
    """The tokens that follow the sound. A plugin makes them, of the context and the task."""


class Hearing(ABC):
    length: int
    """How many rows any stretch of sound becomes."""
    most_samples: int

    @abstractmethod
    def encode(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """It is called on the engine's thread. The rows are then fed as one `Tile`."""

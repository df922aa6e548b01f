"""Turns a prompt's images into tiles, and keeps what the encoder has made of them."""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from cachetools import LRUCache

from gateway.decoding.arrays import CacheKeys, Floats
from gateway.errors import shutting_down
from gateway.images import Image, SplitImage, Tile, Vision
from gateway.plugins.attribution import attribute_errors
from gateway.utils.pictures import decode

Parts: TypeAlias = Sequence[Tile | Sequence[int]]

ROWS_BYTES = 2**28
KNOWN_IMAGES = 1024
# Resized pixels are large, so a request that waits keeps only its file.
SPLIT_IMAGES = 4


class ImageEncoder:
    def __init__(self, vision: Vision) -> None:
        self.placeholder = vision.placeholder
        self._vision: Vision | None = vision
        self._splitting, self._caching = threading.Lock(), threading.Lock()
        self._parts = LRUCache[bytes, Parts](KNOWN_IMAGES)
        self._splits = LRUCache[bytes, SplitImage](SPLIT_IMAGES)
        self._rows = LRUCache[tuple[bytes, int], Floats](ROWS_BYTES, lambda rows: rows.nbytes)

    def parts(self, image: Image, scope: str) -> list["PromptTile | Sequence[int]"]:
        """The digest covers the scope, so that no key can tell what another has sent."""
        digest = hashlib.sha256(repr((scope, image.detail)).encode() + image.data).digest()
        with self._caching:
            parts = self._parts.get(digest)
        return [
            PromptTile(part, self, image, digest, index) if isinstance(part, Tile) else part
            for index, part in enumerate(parts or self._split(image, digest).parts)
        ]

    def known_rows(self, tile: "PromptTile") -> Floats | None:
        return self._rows.get((tile.digest, tile.index))

    def encode(self, tile: "PromptTile") -> Floats:
        with self._caching:
            split = self._splits.get(tile.digest)
        split = split or self._split(tile.image, tile.digest)
        if len(rows := split.encode(tile.index)) != tile.tile.length or not np.isfinite(rows).all():
            raise ValueError("An image's rows are too few, too many, or not numbers.")
        if rows.nbytes <= ROWS_BYTES:
            self._rows[tile.digest, tile.index] = rows
        if not any(isinstance(part, Tile) for part in split.parts[tile.index + 1 :]):
            with self._caching:
                self._splits.pop(tile.digest, None)
        return rows

    def close(self) -> None:
        """After this, the runner may be closed."""
        with self._splitting, self._caching:
            self._vision = None
            self._splits.clear()
            self._rows.clear()

    def _split(self, image: Image, digest: bytes) -> SplitImage:
        with self._splitting:  # One at a time, which also bounds the memory for pixels.
            if not self._vision:
                raise shutting_down()
            pixels = decode(image)
            with attribute_errors("The backend"):
                split = self._vision.split(pixels)
            with self._caching:
                self._parts[digest], self._splits[digest] = split.parts, split
        return split


@dataclass(eq=False)
class PromptTile:
    tile: Tile
    encoder: ImageEncoder
    image: Image
    digest: bytes
    index: int
    start: int = 0
    """Its position in the prompt."""
    rows: Floats | None = None
    """Set when the prefill reaches it, which it never does if the prefix cache has it."""

    @property
    def end(self) -> int:
        return self.start + self.tile.length

    def keys(self) -> CacheKeys:
        """Negative, as those of all rows are."""
        stream = hashlib.shake_128(self.digest + b"%d" % self.index).digest(8 * self.tile.length)
        return np.frombuffer(stream, np.int64) | np.iinfo(np.int64).min

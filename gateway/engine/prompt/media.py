"""Turns a prompt's media into tiles, and keeps what the encoder has made of them."""

import hashlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from cachetools import LRUCache

from gateway.decoding.arrays import CacheKeys, Floats
from gateway.engine.waiting import Wait
from gateway.errors import RequestError, shutting_down
from gateway.generation import Generation
from gateway.media import Hearing, Image, Speech, SplitImage, Tile, Vision
from gateway.plugins.attribution import attribute_errors
from gateway.utils.image_files import decode

Parts: TypeAlias = Sequence[Tile | Sequence[int]]

ROWS_BYTES = 2**28
KNOWN_IMAGES = 1024
# Resized pixels are large, so a request that waits keeps only its file.
SPLIT_IMAGES = 4


class MediaEncoder:
    def __init__(self, vision: Vision | None, hearing: Hearing | None) -> None:
        self.placeholder = vision.placeholder if vision else None
        self._vision, self._hearing, self.hears = vision, hearing, hearing is not None
        self._splitting, self._caching = threading.Lock(), threading.Lock()
        self._parts = LRUCache[bytes, Parts](KNOWN_IMAGES)
        self._splits = LRUCache[bytes, SplitImage](SPLIT_IMAGES)
        self._rows = LRUCache[tuple[bytes, int], Floats](ROWS_BYTES, lambda rows: rows.nbytes)

    def parts(self, image: Image, generation: Generation) -> list["PromptTile | Sequence[int]"]:
        """The digest covers the scope, so that no key can tell what another has sent."""
        about = generation.cache_scope, generation.adapter, image.detail
        digest = hashlib.sha256(repr(about).encode() + image.data).digest()
        source = PromptMedia(image, digest, generation.adapter)
        with self._caching:
            parts = self._parts.get(digest)
        return [
            PromptTile(part, self, source, index) if isinstance(part, Tile) else part
            for index, part in enumerate(parts or self._split(source).parts)
        ]

    def tile_of(self, speech: Speech, generation: Generation) -> "PromptTile":
        hearing, samples = self._hearing, speech.samples.astype(np.float32, copy=False)
        if not hearing or len(samples) > hearing.most_samples or not np.isfinite(samples).all():
            raise RequestError("The model cannot hear this sound.", param="file")
        digest = hashlib.sha256(generation.cache_scope.encode() + samples.tobytes()).digest()
        tile, split = Tile(hearing.length, is_bidirectional=True), Future[SplitImage]()
        split.set_result(SplitImage([tile], lambda _: hearing.encode(samples)))
        return PromptTile(tile, self, PromptMedia(Image(), digest, None, split), 0)

    def recall(self, tile: "PromptTile") -> bool:
        """Says whether it has its rows, which another prompt may have had encoded."""
        if tile.rows is None:
            tile.rows = self._rows.get((tile.source.digest, tile.index))
        return tile.rows is not None

    def encode(self, tile: "PromptTile") -> Wait | None:
        """Sets its rows, unless its file must first be decoded again on another thread."""
        source = tile.source
        source.split = source.split or self._kept_or_new_split(source)
        if not source.split.done():
            return Wait(source.split, keeps_place=True)
        split = source.split.result()
        if len(rows := split.encode(tile.index)) != tile.tile.length or not np.isfinite(rows).all():
            raise ValueError("The encoder's rows are too few, too many, or not numbers.")
        if rows.nbytes <= ROWS_BYTES:
            self._rows[source.digest, tile.index] = rows
        if not any(isinstance(part, Tile) for part in split.parts[tile.index + 1 :]):
            source.split = None
            with self._caching:
                self._splits.pop(source.digest, None)
        tile.rows = rows
        return None

    def close(self) -> None:
        """After this, the runner may be closed."""
        with self._splitting, self._caching:
            self._vision = self._hearing = None
            self._splits.clear()
            self._rows.clear()

    def _kept_or_new_split(self, source: "PromptMedia") -> Future[SplitImage]:
        def split_again() -> None:
            try:
                future.set_result(self._split(source))
            except Exception as error:
                future.set_exception(error)

        future = Future[SplitImage]()
        with self._caching:
            kept = self._splits.get(source.digest)
        if kept:
            future.set_result(kept)
        else:  # No executor, since those stop with the main thread.
            threading.Thread(target=split_again, name="gateway-image", daemon=True).start()
        return future

    def _split(self, source: "PromptMedia") -> SplitImage:
        with self._splitting:  # One at a time, which also bounds the memory for pixels.
            if not self._vision:
                raise shutting_down()
            pixels = decode(source.image)
            with attribute_errors("The backend"):
                split = self._vision.split(pixels, source.adapter)
            with self._caching:
                self._parts[source.digest], self._splits[source.digest] = split.parts, split
        return split


@dataclass(eq=False)
class PromptMedia:
    image: Image
    digest: bytes
    adapter: str | None
    split: Future[SplitImage] | None = None
    """Held from the first of its tiles that is encoded to the last."""


@dataclass(eq=False)
class PromptTile:
    tile: Tile
    encoder: MediaEncoder
    source: PromptMedia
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
        seed = self.source.digest + b"%d" % self.index
        stream = hashlib.shake_128(seed).digest(8 * self.tile.length)
        return np.frombuffer(stream, np.int64) | np.iinfo(np.int64).min

"""A scripted runner that reads images, and files for it."""

import base64
import io

import numpy as np
import PIL.Image

from gateway import SplitImage, Tile, Vision
from gateway.testing.scripted import PIECES, ScriptedRunner, babble


class Letters(Vision):
    """Each pixel of an image's first line is a tile, whose rows read as its red value."""

    def __init__(self, length, is_bidirectional):
        self.tile = {"length": length, "is_bidirectional": is_bidirectional}
        self.seen, self.events = [], []

    def split(self, pixels, adapter):
        def encode(index):
            self.events.append("tile")
            return np.full((self.tile["length"], 2), pixels[0, index - 1, 0] / 2, np.float32)

        self.seen.append(pixels)
        return SplitImage([[*b"["], *(Tile(**self.tile) for _ in pixels[0]), [*b"]"]], encode)


class Seeing(ScriptedRunner):
    def __init__(self, script=babble, *, length=3, is_bidirectional=False, **capacity):
        super().__init__(self._logits, **capacity)
        self.vision, self._inner = Letters(length, is_bidirectional), script

    def forward(self, feeds):
        self.vision.events.append("pass")
        return super().forward(feeds)

    def last_read(self):
        return b"".join(PIECES[token] for token in self._tokens).decode(errors="replace")

    def _logits(self, tokens):
        self._tokens = tokens
        return self._inner(tokens)


def saved(picture, format="PNG", **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def letters(text):
    return saved(
        PIL.Image.fromarray(np.array([[[byte, 0, 0] for byte in text.encode()]], np.uint8))
    )


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(data, **more):
    url = data if isinstance(data, str) else data_url(data)
    return {"type": "image_url", "image_url": {"url": url, **more}}


def showing(*parts):
    """A user's message of texts and files."""
    content = [
        {"type": "text", "text": it} if isinstance(it, str) else image_part(it) for it in parts
    ]
    return [{"role": "user", "content": content}]

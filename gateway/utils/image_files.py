"""Reads image files, with Pillow."""

import hashlib
import io
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from gateway.media import Image

if TYPE_CHECKING:
    import PIL.Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
LOW_DETAIL = 512, 512
ORIENTATION = 0x0112
# From EXIF's numbers to Pillow's. Its own `exif_transpose` writes the EXIF back, which often fails.
TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}


def measure(image: Image) -> tuple[int, int, str]:
    """Its width, its height and its media type, from the header alone."""
    with _open(image) as file:
        return *file.size, f"image/{str(file.format).lower().replace('mpo', 'jpeg')}"


def decode(image: Image) -> NDArray[np.uint8]:
    """As a viewer shows it: upright, on white, and for an animation its first frame."""
    import PIL.Image

    with _open(image) as file:
        try:
            file.load()
            picture = _upright(file)
            if picture.mode.startswith("I"):  # Pillow would clip 16 bits of grey, not scale them.
                picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            if picture.has_transparency_data:
                white = PIL.Image.new("RGBA", picture.size, "white")
                picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
            picture = picture.convert("RGB")
        except Exception as error:  # Each of its decoders fails in its own way.
            raise image.refusal(f"the file is damaged: {error}") from None
    if image.detail == "low":
        picture.thumbnail(LOW_DETAIL)
    return np.array(picture)


@cached(LRUCache(4096), lambda image: hashlib.sha256(image.data).digest(), threading.Lock())
def require_whole(image: Image) -> None:
    """A history's images come again with every request, so each is decoded for this only once."""
    decode(image)


def _upright(file: "PIL.Image.Image") -> "PIL.Image.Image":
    import PIL.Image

    with suppress(Exception):  # Damaged EXIF does the pixels no harm.
        return file.transpose(PIL.Image.Transpose(TURNS[file.getexif()[ORIENTATION]]))
    return file


def _open(image: Image) -> "PIL.Image.Image":
    import PIL.Image  # Most servers never see an image.

    try:
        return PIL.Image.open(io.BytesIO(image.data), formats=FORMATS)
    except PIL.Image.DecompressionBombError:
        raise image.refusal("it is far over limits.image_pixels", "limit_exceeded") from None
    except Exception:
        raise image.refusal("it is not a whole PNG, JPEG, WebP or GIF file") from None

"""Reads image files, with Pillow."""

import io
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from gateway.images import Image

if TYPE_CHECKING:
    import PIL.Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
LOW_DETAIL = 512, 512


def measure(image: Image) -> tuple[int, int, str]:
    """Its width, its height and its media type, from the header alone."""
    with _open(image) as file:
        return *file.size, f"image/{str(file.format).lower().replace('mpo', 'jpeg')}"


def decode(image: Image) -> NDArray[np.uint8]:
    """As a viewer shows it: upright, on white, and for an animation its first frame."""
    import PIL.Image
    import PIL.ImageOps

    with _open(image) as file:
        try:
            picture = PIL.ImageOps.exif_transpose(file)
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


def _open(image: Image) -> "PIL.Image.Image":
    import PIL.Image  # Most servers never see an image.

    try:
        return PIL.Image.open(io.BytesIO(image.data), formats=FORMATS)
    except PIL.Image.DecompressionBombError:
        raise image.refusal("it is far over limits.image_pixels", "limit_exceeded") from None
    except Exception:
        raise image.refusal("it is not a whole PNG, JPEG, WebP or GIF file") from None

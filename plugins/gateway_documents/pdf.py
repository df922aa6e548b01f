"""A program that reads a PDF from its input with PDFium, and prints its pages as JSON."""

import base64
import io
import json
import math
import resource
import sys
from contextlib import suppress
from typing import Any

import pypdfium2
from pypdfium2 import raw

MEMORY_BYTES, MOST_CHARACTERS = 2**31, 2**24
LONGEST_SIDE = 1536
# A page is mostly a picture if it has no more text than a caption, and shapes cover this share.
CAPTION_LENGTH, COVERED = 200, 0.5


class LimitError(Exception):
    pass


def read(data: bytes, max_pages: int, max_scanned_pages: int) -> list[dict[str, Any]]:
    document = pypdfium2.PdfDocument(data)
    document.init_forms()
    if len(document) > max_pages:
        raise LimitError(f"it has over this server's plugins.documents.max_pages of {max_pages}")
    pages, characters, pictures = list[dict[str, Any]](), 0, 0
    for page in document:
        raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)  # A form's answers then count as text.
        page.close()
        page = document[len(pages)]
        text = (
            page.get_textpage()
            .get_text_bounded()
            .replace("\r\n", "\n")
            .replace("\x02", "-")
            .strip()
        )
        if (characters := characters + len(text)) > MOST_CHARACTERS:
            raise LimitError(f"it has over {MOST_CHARACTERS} characters")
        objects = list(page.get_objects()) if len(text) <= CAPTION_LENGTH else []
        # Only those at the top have their bounds in the page's own coordinates.
        drawn = (it for it in objects if not it.level and it.type != raw.FPDF_PAGEOBJ_TEXT)
        covered = sum(_area(it.get_bounds()) for it in drawn)
        is_picture = covered > COVERED * math.prod(page.get_size()) or (objects and not text)
        is_scan = not text and any(it.type == raw.FPDF_PAGEOBJ_IMAGE for it in objects)
        if is_picture and (pictures := pictures + 1) > max_scanned_pages and is_scan:
            limit = f"plugins.documents.max_scanned_pages of {max_scanned_pages}"
            raise LimitError(f"page {len(pages) + 1} is a scan, and is over this server's {limit}")
        picture = _rendered(page) if is_picture and pictures <= max_scanned_pages else None
        if is_picture and not picture:
            text += "\n[This page has a picture, which cannot be shown to you.]"
        pages.append({"text": text, "picture": picture, "is_scan": is_scan})
        page.close()
    return pages


def _area(bounds: tuple[float, float, float, float]) -> float:
    left, bottom, right, top = bounds
    return (right - left) * (top - bottom)


def _rendered(page: Any) -> str:
    file = io.BytesIO()
    page.render(scale=LONGEST_SIDE / max(page.get_size())).to_pil().save(file, "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()


def main() -> None:
    max_pages, max_scanned_pages, seconds = (math.ceil(float(it)) for it in sys.argv[1:])
    # The second ends it even if the server has been killed.
    for kind, limit in ((resource.RLIMIT_AS, MEMORY_BYTES), (resource.RLIMIT_CPU, seconds + 1)):
        with suppress(ValueError):  # It has a lower one already, or macOS takes none.
            resource.setrlimit(kind, (limit, limit))
    found: dict[str, Any]
    try:
        found = {"pages": read(sys.stdin.buffer.read(), max_pages, max_scanned_pages)}
    except LimitError as error:
        found = {"problem": str(error), "code": "limit_exceeded"}
    except pypdfium2.PdfiumError as error:
        is_locked = error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)
        problem = "the PDF is locked with a password" if is_locked else "the PDF is damaged"
        found = {"problem": problem, "code": "invalid_file"}
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main()

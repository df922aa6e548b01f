"""Reads the text files, PDFs and images that a chat has as files."""

import asyncio
import base64
import hashlib
import json
import re
import sys
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from cachetools import LRUCache
from pydantic import BaseModel, Field

from gateway import Document, Image, current_caller, hookimpl

Parts: TypeAlias = list[str | Image]

IMAGE_START = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", re.DOTALL)
PDF_START = re.compile(rb"\W{0,1024}%PDF")
READER = Path(__file__).with_name("pdf.py")
READERS_AT_ONCE, CACHE_BYTES = 4, 2**26


class Documents:
    class Settings(BaseModel):
        max_pages: int = Field(1000, ge=1)
        max_scanned_pages: int = Field(64, ge=0)
        max_seconds: float = Field(30, gt=0)

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._readers = asyncio.Semaphore(READERS_AT_ONCE)
        # A conversation sends its files again at every turn.
        self._outputs = LRUCache[tuple[str, bytes], bytes](CACHE_BYTES, len)

    # Last, so that another plugin can read a kind of file in its own way.
    @hookimpl(trylast=True)
    async def gateway_read_document(self, document: Document) -> Parts | None:
        if IMAGE_START.match(document.data):
            return [Image(data=document.data)]
        name = f" name={json.dumps(document.name[:256], ensure_ascii=False)}" * bool(document.name)
        parts = await self._pages(document) if PDF_START.match(document.data) else _text(document)
        return parts and [f"<document{name}>\n", *parts, "</document>"]

    async def _pages(self, document: Document) -> Parts:
        digest = await asyncio.to_thread(hashlib.sha256, document.data)
        key = current_caller().digest, digest.digest()
        output = self._outputs.get(key) or await self._run_reader(document)
        if len(output) <= CACHE_BYTES:
            self._outputs[key] = output
        found = await asyncio.to_thread(json.loads, output)
        if "problem" in found:
            raise document.refusal(found["problem"], found["code"])
        return [part for at, page in enumerate(found["pages"], 1) for part in _page(at, page)]

    async def _run_reader(self, document: Document) -> bytes:
        """In a process of its own, where a damaged file can crash or hang and harm nothing."""
        settings = self._settings
        limits = map(str, (settings.max_pages, settings.max_scanned_pages, settings.max_seconds))
        async with self._readers:
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-P", READER, *limits, stdin=PIPE, stdout=PIPE, stderr=DEVNULL
            )
            try:
                async with asyncio.timeout(settings.max_seconds):
                    output, _ = await process.communicate(document.data)
            except TimeoutError:
                limit = f"plugins.documents.max_seconds of {settings.max_seconds:g}"
                problem = f"reading it takes longer than this server's {limit}"
                raise document.refusal(problem, "limit_exceeded") from None
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()
        if process.returncode:
            raise document.refusal("the PDF is damaged, or takes too much memory to read")
        return output


def _text(document: Document) -> Parts | None:
    try:
        text = document.data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else [text.removesuffix("\n") + "\n"]


def _page(number: int, page: dict[str, Any]) -> Iterator[str | Image]:
    yield f"[Page {number}]\n{page['text']}".rstrip() + "\n"
    if page["picture"]:
        data, origin = base64.b64decode(page["picture"]), f"page {number} is a scan"
        yield Image(data=data, origin=origin, is_result=not page["is_scan"])
        yield "\n"

"""Puts what the plugins read in a chat's files into its messages."""

import asyncio
import base64
from dataclasses import replace

from gateway.context import omit
from gateway.errors import RequestError
from gateway.generation import Chat, Generation
from gateway.media import Document, Image
from gateway.messages import new_mark
from gateway.plugins.manager import Plugins
from gateway.request.limits import by_priority, over_limit
from gateway.settings.schema import Limits
from gateway.text.tokenizer import any_of


async def with_documents_read(
    generation: Generation, plugins: Plugins, limits: Limits
) -> Generation:
    if not generation.documents or not isinstance(chat := generation.prompt, Chat):
        return generation
    reader, texts = _Reader(plugins, limits), dict[str, str]()
    for mark, document in by_priority(generation.documents):
        try:
            texts[mark] = await reader.read(document)
        except RequestError as error:
            if not document.is_result:
                raise
            omit("file")
            problem = str(error).removeprefix(f"{document.param}: ")
            texts[mark] = f"[The result has a file here, which cannot be shown to you: {problem}]"

    def with_texts(content: str) -> str:
        pieces = (texts.get(piece, piece) for piece in marks.split(content) if piece)
        return "\n\n".join(pieces)

    marks = any_of(texts)
    messages = tuple({**it, "content": with_texts(it["content"])} for it in chat.messages)
    images = {**generation.images, **reader.images}
    return replace(generation, prompt=replace(chat, messages=messages), images=images, documents={})


class _Reader:
    """For one request, whose documents share the limits."""

    def __init__(self, plugins: Plugins, limits: Limits) -> None:
        self.images: dict[str, Image] = {}
        self._plugins, self._limits = plugins, limits
        self._count, self._room = 0, limits.document_bytes

    async def read(self, document: Document) -> str:
        """Its text, with a mark in the place of each of its images."""
        self._count += 1
        if self._count > self._limits.documents:
            raise over_limit(document, "documents", self._limits)
        document = await self._with_data(document)
        self._take(document, len(document.data))
        answers = await self._plugins.ask("gateway_read_document", document=document)
        if not answers:
            raise document.refusal("this server reads only PDFs, images, and text in UTF-8")
        pieces = []
        for part in answers[0][1]:
            if isinstance(part, Image):
                mark, is_result = new_mark(), part.is_result or document.is_result
                self.images[mark] = replace(part, param=document.param, is_result=is_result)
                pieces.append(mark)
            else:
                pieces.append(part)
        text = "".join(pieces)
        self._take(document, max(len(text) - len(document.data), 0))  # A PDF is compressed.
        return text

    async def _with_data(self, document: Document) -> Document:
        if document.file_id:
            asked = {"file_id": document.file_id, "max_bytes": self._room}
            try:
                answers = await self._plugins.ask("gateway_find_file", **asked)
            except RequestError as error:
                raise document.refusal(
                    str(error).rstrip("."), error.code or "invalid_file"
                ) from None
            if not answers:
                raise document.refusal(f"there is no file '{document.file_id[:64]}'")
            found: Document = answers[0][1]
            return replace(document, name=document.name or found.name, data=found.data)
        if document.encoded.startswith(("http://", "https://")):
            raise document.refusal("this server fetches no files. Send its data, or upload it")
        try:
            data = document.data or await asyncio.to_thread(_decoded, document.encoded)
        except ValueError:
            raise document.refusal("it is not valid base64") from None
        if not data:
            raise document.refusal("it has no data and no file id")
        return replace(document, data=data, encoded="")

    def _take(self, document: Document, size: int) -> None:
        if size > self._room:
            raise over_limit(document, "document_bytes", self._limits)
        self._room -= size


def _decoded(text: str) -> bytes:
    bare = text.rpartition(";base64,")[2]
    return base64.b64decode("".join(bare.split()), validate=True)

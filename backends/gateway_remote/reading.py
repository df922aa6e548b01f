"""Reads a server's bytes, whole or as events. Past a limit, it raises `OverflowError`."""

from collections.abc import AsyncIterator


async def read_whole(content: AsyncIterator[bytes], limit: int) -> bytearray:
    whole = bytearray()
    async for block in content:
        whole += block
        if len(whole) > limit:
            raise OverflowError
    return whole


async def server_sent(content: AsyncIterator[bytes], limit: int) -> AsyncIterator[bytearray]:
    """Each event's data. Lines are cut here, since httpx also cuts them at U+2028 and the like."""
    line, data = bytearray(), bytearray()
    async for block in content:
        for part in block.splitlines(keepends=True):
            line += part
            if len(line) + len(data) > limit:
                raise OverflowError
            if not part.endswith(b"\n"):
                continue
            name, _, value = line.rstrip(b"\r\n").partition(b":")
            if name == b"data":
                data += value.removeprefix(b" ") + b"\n"
            elif name == b"error":  # As older llama-servers send it.
                data += b'{"error": %b}\n' % bytes(value)
            elif data and line.isspace():
                yield data[:-1]
                data.clear()
            line.clear()

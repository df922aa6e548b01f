"""The two files of `gateway batch`. The output is also its record of what has been done."""

import codecs
import fcntl
import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Set
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gateway.errors import StartupError

PREFIX = "batch_req_"
LINE_START = f'{{"id":"{PREFIX}'.encode()


class Line(NamedTuple):
    number: int
    id: str
    """From its text, so that it is the same after other lines are added or mended."""
    text: bytes


def read_lines(path: Path) -> Iterator[Line]:
    seen = Counter[str]()
    with path.open("rb") as file:
        for number, raw in enumerate(file, 1):
            if number == 1 and raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise StartupError(f"{path} is UTF-16. Save it as UTF-8.")
            if text := raw.removeprefix(codecs.BOM_UTF8).strip():
                seen[digest := hashlib.sha256(text).hexdigest()[:24]] += 1
                yield Line(number, f"{PREFIX}{digest}_{seen[digest]}", text)


def resume(output: BinaryIO, wanted: Set[str]) -> dict[str, bool]:
    """Whether each request that has a line succeeded. It drops a line that a kill cut short."""
    try:
        fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartupError(f"another batch is writing to {output.name}.") from None
    foreign = StartupError(f"{output.name} has other lines than this input's. Name a new file.")
    done, size = dict[str, bool](), output.seek(0)
    for raw in output:
        if not (raw.startswith(LINE_START) or LINE_START.startswith(raw)):
            raise foreign
        if raw.endswith(b"\n"):
            try:
                result = json.loads(raw)
            except ValueError:
                raise foreign from None
            done[result["id"]], size = not result.get("error"), size + len(raw)
    if done and wanted.isdisjoint(done):
        raise foreign
    output.truncate(size)
    return done

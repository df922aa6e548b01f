"""The two files of `gateway batch`. The output is also its record of what has been done."""

import codecs
import fcntl
import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Set
from contextlib import contextmanager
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


@contextmanager
def resuming(path: Path, wanted: Set[str]) -> Iterator[tuple[BinaryIO, dict[str, bool]]]:
    """The output to append to, and whether each request that it has a result for succeeded."""
    if path.exists() and not path.is_file():
        raise StartupError(f"{path} must be an ordinary file, since a later run reads it.")
    with _locked(path) as output:
        done, stale = _review(output, wanted)
        if not stale:
            yield output, done
            return
        # A copy takes its place, so that a kill in the meantime loses nothing.
        with _locked(copy := Path(f"{path.resolve()}.partial")) as mended:
            mended.truncate(0)
            shutil.copymode(path, copy)
            output.seek(0)
            mended.writelines(raw for at, raw in enumerate(output) if at not in stale)
            mended.flush()
            os.fsync(mended.fileno())
            copy.replace(path.resolve())
            yield mended, done


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    with path.open("ab+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another batch is writing to {path}.") from None
        yield file


def _review(output: BinaryIO, wanted: Set[str]) -> tuple[dict[str, bool], set[int]]:
    """Also the lines to drop: one that a kill cut short, and errors that may no longer hold."""
    foreign = StartupError(f"{output.name} has other lines than this input's. Name a new file.")
    done, stale, has_others = dict[str, bool](), set[int](), False
    output.seek(0)
    for at, raw in enumerate(output):
        if not (raw.startswith(LINE_START) or LINE_START.startswith(raw.strip())):
            raise foreign
        if not (raw.strip() and raw.endswith(b"\n")):
            stale.add(at)
            continue
        try:
            result = json.loads(raw)
        except ValueError:
            raise foreign from None
        if result.get("error") and (result["id"] not in wanted or not result.get("response")):
            stale.add(at)
        elif result["id"] in wanted:
            done[result["id"]] = not result.get("error")
        else:
            has_others = True
    if has_others and not done:
        raise foreign
    return done, stale

"""The two files of `gateway batch`. The output is also its record of what has been done."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

from pydantic_core import from_json

from gateway.batching import BatchRequest
from gateway.errors import RequestError, StartupError

logger = logging.getLogger("gateway")

LONGEST_LINE = 2**28
PREFIX = "batch_req_"
LINE_START = f'{{"id":"{PREFIX}'.encode()
Wanted: TypeAlias = Mapping[str, str | None]
"""Each line's `custom_id`, by its `id`."""


class Line(NamedTuple):
    number: int
    id: str
    """From its content, so that it is the same after other lines are added or mended."""
    text: bytes
    custom_id: str | None
    is_repeat: bool
    """Whether an earlier line has that `custom_id`."""


def read_lines(path: Path) -> Iterator[Line]:
    seen = Counter[str | bytes]()
    with path.open("rb") as file:
        try:
            for number, text in BatchRequest.lines_of(file, LONGEST_LINE):
                content, name = _identify(text)
                digest = hashlib.sha256(content).hexdigest()[:24]
                seen[key := content if name is None else name] += 1
                id = f"{PREFIX}{digest}_{seen[key]}"
                yield Line(number, id, text, name, name is not None and seen[key] > 1)
        except RequestError as error:
            raise StartupError(f"{path} {error}") from None


def _identify(text: bytes) -> tuple[bytes, str | None]:
    """A line without its own spacing, and its `custom_id`."""
    try:
        data = from_json(text)
    except ValueError:
        return text, None
    name = data.get("custom_id") if isinstance(data, dict) else None
    return json.dumps(data).encode(), name if isinstance(name, str) else None


@contextmanager
def resuming(path: Path, wanted: Wanted) -> Iterator[tuple[BinaryIO, dict[str, bool]]]:
    """The output to append to, and whether each request that it has a result for succeeded."""
    if path.exists() and not path.is_file():
        raise StartupError(f"{path} must be an ordinary file, since a later run reads it.")
    with _locked(path) as output:
        done, stale, replaced = _review(output, wanted)
        if not stale:
            yield output, done
            return
        if replaced:
            with _locked(earlier := Path(f"{path}.replaced")) as file:
                shutil.copymode(path, earlier)
                file.writelines(replaced)
                file.flush()
                os.fsync(file.fileno())
            message = "%d answered lines have changed. Their old answers are now in %s."
            logger.warning(message, len(replaced), earlier)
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


def _review(output: BinaryIO, wanted: Wanted) -> tuple[dict[str, bool], set[int], list[bytes]]:
    """Also the places of the lines to drop, and those of them that answer a line since changed.

    The others are one that a kill cut short, and errors that may no longer hold.
    """
    foreign = StartupError(f"{output.name} has other lines than this input's. Name a new file.")
    done, stale, has_others = dict[str, bool](), set[int](), False
    names, replaced = set(wanted.values()), list[bytes]()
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
            if result.get("custom_id") in names:
                stale.add(at)
                replaced.append(raw)
    if has_others and not done:
        raise foreign
    return done, stale, replaced

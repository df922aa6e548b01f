"""A snapshot as a file.

It has `MAGIC`, the header's size and its SHA-256, the header in MessagePack, and then the state and
each checkpoint in records of AES-GCM. A runner's state may include token ids, so it is encrypted.
"""

import hashlib
import hmac
import os
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from gateway.prompt_cache.snapshot import Checkpoint, Index, Snapshot

# Raise it when the layout changes. It names the folder too, so releases keep out of each other's.
FORMAT_VERSION = 2
MAGIC = b"gateway prompts %d\n" % FORMAT_VERSION
PREAMBLE = struct.Struct(f"<{len(MAGIC)}sI32s")
LARGEST_HEADER = 2**25
RECORD_BYTES, TAG_BYTES = 2**20, 16


class DamagedError(ValueError):
    pass


@dataclass(frozen=True)
class Header:
    index: Index
    salt: bytes
    state_size: int
    checkpoints: list[tuple[int, int]]
    """The length and the size of each."""


def write_snapshot(file: BinaryIO, snapshot: Snapshot, deadline: "Deadline") -> None:
    sizes = [(each.length, each.state.nbytes) for each in snapshot.checkpoints]
    header = Header(snapshot.index, os.urandom(16), snapshot.state.nbytes, sizes)
    encoded = msgspec.msgpack.encode(header)
    checksum = hashlib.sha256(encoded).digest()
    file.write(PREAMBLE.pack(MAGIC, len(encoded), checksum) + encoded)
    cipher = _cipher(snapshot.secret, checksum)
    for nonce, record in _records([snapshot.state, *(it.state for it in snapshot.checkpoints)]):
        deadline.check()
        file.write(cipher.encrypt(nonce, record, None))


def read_index(path: Path) -> Index:
    with path.open("rb") as file:
        return _read_header(file)[0].index


def read_snapshot(path: Path, secret: bytes) -> Snapshot:
    with path.open("rb") as file:
        header, checksum = _read_header(file)
        sizes = [header.state_size, *(size for _, size in header.checkpoints)]
        cipher, parts = _cipher(secret, checksum), [np.empty(it, np.uint8).data for it in sizes]
        try:
            for nonce, record in _records(parts):
                sealed = file.read(len(record) + TAG_BYTES)
                record[:] = cipher.decrypt(nonce, sealed, None)
        except InvalidTag:
            raise DamagedError("its state is damaged or cut short") from None
    checkpoints = map(Checkpoint, (length for length, _ in header.checkpoints), parts[1:])
    return Snapshot(header.index, parts[0], tuple(checkpoints), secret)


@dataclass
class Deadline:
    """It can be brought forward while a write is under way."""

    at: float = float("inf")

    @property
    def has_passed(self) -> bool:
        return time.monotonic() > self.at

    def check(self) -> None:
        if self.has_passed:
            raise TimeoutError("the time for saving prompts has run out")


def _read_header(file: BinaryIO) -> tuple[Header, bytes]:
    magic, size, checksum = PREAMBLE.unpack(file.read(PREAMBLE.size).ljust(PREAMBLE.size))
    encoded = file.read(min(size, LARGEST_HEADER))
    if magic != MAGIC or hashlib.sha256(encoded).digest() != checksum:
        raise DamagedError("its header is damaged")
    return msgspec.msgpack.decode(encoded, type=Header), checksum


def _cipher(secret: bytes, checksum: bytes) -> AESGCM:
    """The header has a salt, so no two files share a key, and counting makes safe nonces."""
    return AESGCM(hmac.digest(secret, checksum, "sha256"))


def _records(parts: list[memoryview]) -> Iterator[tuple[bytes, memoryview]]:
    numbers = count()
    for part in (each.cast("B") for each in parts if each.nbytes):
        for start in range(0, len(part), RECORD_BYTES):
            yield next(numbers).to_bytes(12), part[start : start + RECORD_BYTES]

"""The cache of converted models. A file is there whole, or not at all."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from gateway import StartupError, cache_directory
from gateway_common.sources import read_json
from gateway_llama_cpp.convert.checkpoint import ADDED_TOKENS, Architecture
from gateway_llama_cpp.native import logger
from gateway_llama_cpp.options import Quantization

# Raise it when the converter's output changes: models are then converted again.
FORMAT_VERSION = 1
# Below this, a model is quick in any precision, and loses the most by rounding.
SMALL_MODEL_PARAMETERS = 300_000_000
Q8_0_BLOCK = 32
# Raise it when the converter is corrected: each conversion is then compared with today's, once.
CHECK_VERSION = 1


def default_quantization(architecture: Architecture) -> Quantization:
    is_small = architecture.parameters < SMALL_MODEL_PARAMETERS or architecture.family == "bert"
    has_whole_blocks = not (
        architecture.width % Q8_0_BLOCK or architecture.feed_forward % Q8_0_BLOCK
    )
    return "q8_0" if has_whole_blocks and not is_small else "f16"


def path_for(name: str, identity: object, quantization: Quantization) -> Path:
    """Where a conversion is kept. `identity` must change when the checkpoint does."""
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    return cache_directory() / f"gguf-v{FORMAT_VERSION}" / f"{name}-{digest}-{quantization}.gguf"


def can_requantize(path: Path, architecture: Architecture) -> bool:
    """Whether it can be made from a conversion in f16 that is kept, without the checkpoint."""
    half = _half_of(path)
    is_kept = all(map(Path.exists, _files_of(half, architecture)))
    return is_kept and path.stem.endswith(("-q8_0", "-q4")) and not discard_if_damaged(half)


def discard_if_wrong(folder: Path, architecture: Architecture, path: Path) -> None:
    """Earlier releases passed over parts of some checkpoints. Its conversion in f16 counts too."""
    for each in (path, _half_of(path)):
        if each.exists() and not _is_checked(folder, each):
            from gateway_llama_cpp.convert.verification import difference

            logger.info("Checking %s against its checkpoint, once", each.name)
            # In a cache that cannot be written, it is checked at each start.
            what = difference(each, folder, architecture)
            if what:
                logger.warning("%s has the wrong %s, and is converted again", each, what)
                each.unlink(missing_ok=True)
            else:
                with suppress(OSError):
                    _mark_checked(folder, each)
        if each.exists():
            return


def _mark(folder: Path) -> str:
    """The tokenizer reads one more file than a conversion's name accounts for."""
    return repr((CHECK_VERSION, read_json(folder / ADDED_TOKENS, optional=True)))


def _is_checked(folder: Path, path: Path) -> bool:
    mark = path.with_suffix(".checked")
    return mark.exists() and mark.read_bytes() == _mark(folder).encode()


def _mark_checked(folder: Path, path: Path) -> None:
    path.with_suffix(".checked").write_bytes(_mark(folder).encode())


def mmproj_of(path: Path) -> Path:
    return path.with_name(f"mmproj-{path.name}")


def convert_once(
    folder: Path, architecture: Architecture, quantization: Quantization, path: Path
) -> Path:
    needed = _files_of(path, architecture)
    if not all(map(Path.exists, needed)):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            # Another process may have held the lock to make it.
            if not all(map(Path.exists, needed)):
                logger.info("Converting it, once, to %s", path)
                _convert(folder, architecture, quantization, path)
    return path


def discard_if_damaged(path: Path) -> bool:
    """It is slow. A file that has failed to load may only have been too large."""
    from gguf import GGUFReader

    with FileLock(path.with_suffix(".lock")):
        try:
            GGUFReader(path)
        except (ValueError, IndexError, KeyError, FileNotFoundError):
            logger.warning("%s is damaged", path)
            path.unlink(missing_ok=True)
            return True
    return False


def _half_of(path: Path) -> Path:
    return path.with_name(f"{path.name.rpartition('-')[0]}-f16.gguf")


def _files_of(path: Path, architecture: Architecture) -> list[Path]:
    return [path, mmproj_of(path)] if architecture.has_vision else [path]


def _convert(
    folder: Path, architecture: Architecture, quantization: Quantization, path: Path
) -> None:
    # Its libraries would add a second to every start.
    from gateway_llama_cpp.convert.vision import write_mmproj
    from gateway_llama_cpp.convert.weights import quantize, write_gguf

    # Fixed names, so that what a killed conversion left is overwritten by the next.
    partial, unquantized = path.with_suffix(".partial"), path.with_suffix(".unquantized")
    has_half = can_requantize(path, architecture)
    try:
        if architecture.has_vision:
            if has_half:
                shutil.copyfile(mmproj_of(_half_of(path)), partial)
            else:
                write_mmproj(folder, architecture, partial, half=quantization != "f32")
            _publish(partial, mmproj_of(path))
        if quantization == "f32" or quantization == "f16":
            write_gguf(folder, architecture, partial, half=quantization == "f16")
        elif has_half:
            quantize(_half_of(path), partial, quantization)
        else:
            write_gguf(folder, architecture, unquantized, half=True)
            quantize(unquantized, partial, quantization)
        _mark_checked(folder, path)
        _publish(partial, path)
    except StartupError:
        raise
    except Exception as error:  # A full disk, or any of the ways in which a checkpoint can be odd.
        raise StartupError(f"converting {folder} into {path.parent} failed: {error!r}") from error
    finally:
        partial.unlink(missing_ok=True)
        unquantized.unlink(missing_ok=True)


def _publish(partial: Path, path: Path) -> None:
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(path)

"""The cache of converted models. A file is there whole, or not at all."""

import hashlib
import os
from pathlib import Path

from filelock import FileLock

from gateway import StartupError
from gateway_llama_cpp.convert.checkpoint import Architecture
from gateway_llama_cpp.native import logger
from gateway_llama_cpp.options import Quantization

# Raise it when the converter's output changes: models are then converted again.
FORMAT_VERSION = 1
SMALL_MODEL_PARAMETERS = 2_000_000_000


def default_quantization(architecture: Architecture) -> Quantization:
    return "f16" if architecture.parameters < SMALL_MODEL_PARAMETERS else "q8_0"


def path_for(name: str, identity: object, quantization: Quantization) -> Path:
    """Where a conversion is kept. `identity` must change when the checkpoint does."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    return cache / "gateway" / f"gguf-v{FORMAT_VERSION}" / f"{name}-{digest}-{quantization}.gguf"


def mmproj_of(path: Path) -> Path:
    return path.with_name(f"mmproj-{path.name}")


def convert_once(
    folder: Path, architecture: Architecture, quantization: Quantization, path: Path
) -> Path:
    needed = [path, *[mmproj_of(path)] * architecture.has_vision]
    if not all(map(Path.exists, needed)):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            # Another process may have held the lock to make it.
            if not all(map(Path.exists, needed)):
                logger.info("Converting it, once, to %s", path)
                _convert(folder, architecture, quantization, path)
    return path


def discard_if_damaged(path: Path) -> bool:
    """Asked once a file has failed to load, since this is slow. It may only have been too large."""
    from gguf import GGUFReader

    with FileLock(path.with_suffix(".lock")):
        try:
            GGUFReader(path)
        except (ValueError, IndexError, KeyError, FileNotFoundError):
            logger.warning("%s is damaged", path)
            path.unlink(missing_ok=True)
            return True
    return False


def _convert(
    folder: Path, architecture: Architecture, quantization: Quantization, path: Path
) -> None:
    # Its libraries would add a second to every start.
    from gateway_llama_cpp.convert.vision import write_mmproj
    from gateway_llama_cpp.convert.weights import quantize, write_gguf

    # Fixed names, so that what a killed conversion left is overwritten by the next.
    partial, unquantized = path.with_suffix(".partial"), path.with_suffix(".unquantized")
    try:
        if architecture.has_vision:
            write_mmproj(folder, architecture, partial, half=quantization != "f32")
            _publish(partial, mmproj_of(path))
        if quantization == "f32" or quantization == "f16":
            write_gguf(folder, architecture, partial, half=quantization == "f16")
        else:
            write_gguf(folder, architecture, unquantized, half=True)
            quantize(unquantized, partial, quantization)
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

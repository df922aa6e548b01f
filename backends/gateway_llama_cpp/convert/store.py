"""The cache of converted models. A file is there whole, or not at all."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from gateway import StartupError
from gateway_llama_cpp.convert.checkpoint import Architecture
from gateway_llama_cpp.convert.weights import quantize, write_gguf
from gateway_llama_cpp.native import logger
from gateway_llama_cpp.options import Quantization

# Raise it when the converter's output changes: models are then converted again.
FORMAT_VERSION = 1
SMALL_MODEL_PARAMETERS = 2_000_000_000


def converted(
    folder: Path,
    name: str,
    identity: str,
    architecture: Architecture,
    quantization: Quantization | None,
    fetch: Callable[[], None] = lambda: None,
) -> Path:
    """The GGUF for a checkpoint. `identity` changes when it does; `fetch` completes `folder`."""
    if not quantization:
        quantization = "f16" if architecture.parameters < SMALL_MODEL_PARAMETERS else "q8_0"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
    path = cache / "gateway" / f"gguf-v{FORMAT_VERSION}" / f"{name}-{digest}-{quantization}.gguf"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():  # Another process may have held the lock to make it.
            fetch()
            logger.info("Converting %s, once, to %s", name, path)
            _convert(folder, architecture, quantization, path)
    return path


def _convert(
    folder: Path, architecture: Architecture, quantization: Quantization, path: Path
) -> None:
    # Fixed names, so that what a killed conversion left is overwritten by the next.
    partial, unquantized = path.with_suffix(".partial"), path.with_suffix(".unquantized")
    try:
        if quantization == "f32" or quantization == "f16":
            write_gguf(folder, architecture, partial, half=quantization == "f16")
        else:
            write_gguf(folder, architecture, unquantized, half=True)
            quantize(unquantized, partial, quantization)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise StartupError(f"converting {folder} into {path.parent} failed: {error}") from error
    finally:
        partial.unlink(missing_ok=True)
        unquantized.unlink(missing_ok=True)

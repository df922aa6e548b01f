"""Fails a model at load if it gives NaN, since it would then fail every request."""

import numpy as np
from numpy.typing import NDArray

from gateway import StartupError


def require_numbers(output: NDArray[np.float32]) -> None:
    """A model may forbid some of its tokens with minus infinity."""
    if not np.isfinite(output.max()):
        raise StartupError("it gives NaN. Its weights are damaged, or need a wider precision.")

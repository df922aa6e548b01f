"""sentence-transformers' modules that follow the pooling, in numpy."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gateway import StartupError
from gateway_common.pooling import MODULE_WEIGHTS, Module
from gateway_common.sources import CONFIG, read_json

Rows: TypeAlias = NDArray[np.float32]
Step: TypeAlias = Callable[[Rows], Rows]

ACTIVATIONS: dict[str, Step] = {
    "Identity": lambda rows: rows,
    "Tanh": np.tanh,
    "ReLU": lambda rows: np.maximum(rows, 0),
    "Sigmoid": lambda rows: (1 + np.tanh(rows / 2)) / 2,
    "SiLU": lambda rows: rows * (1 + np.tanh(rows / 2)) / 2,
    "GELU": lambda rows: rows * (1 + np.vectorize(math.erf, "f")(rows / math.sqrt(2))) / 2,
}
POOLED = "sentence_embedding"
LAYER_NORM_EPSILON = 1e-5


def load_step(module: Module) -> Step:
    try:
        if module.kind == "Dense":
            return _dense(module.folder)
        if module.kind == "LayerNorm":
            return _layer_norm(module.folder)
    except KeyError as error:
        raise StartupError(f"{module.folder} lacks the tensor {error}.") from error
    return _normalize if module.kind == "Normalize" else ACTIVATIONS["Identity"]


def _normalize(rows: Rows) -> Rows:
    normalized: Rows = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)
    return normalized


def _dense(folder: Path) -> Step:
    config, weights = read_json(folder / CONFIG), _weights(folder)
    name = config.get("activation_function", "torch.nn.Tanh")
    activation = ACTIVATIONS.get(name.rpartition(".")[2])
    if not activation or not name.startswith("torch."):
        raise StartupError(f"its Dense module has the activation {name}, which is not supported.")
    if {config.get(f"module_{end}_name") or POOLED for end in ("input", "output")} != {POOLED}:
        raise StartupError("its Dense module is not for the pooled vector.")
    matrix, bias = weights["linear.weight"], weights.get("linear.bias", np.float32(0))

    def step(rows: Rows) -> Rows:
        result = activation(rows @ matrix.T + bias)
        if config.get("use_residual"):
            result += rows @ weights["residual.weight"].T if "residual.weight" in weights else rows
        return result

    return step


def _layer_norm(folder: Path) -> Step:
    weights = _weights(folder)
    scale, bias = weights["norm.weight"], weights["norm.bias"]

    def step(rows: Rows) -> Rows:
        centred: Rows = rows - rows.mean(axis=1, keepdims=True)
        centred /= np.sqrt(centred.var(axis=1, keepdims=True) + LAYER_NORM_EPSILON)
        return centred * scale + bias

    return step


def _weights(folder: Path) -> dict[str, Rows]:
    import ml_dtypes  # noqa: F401  (Teaches numpy the bfloat16 type.)
    from safetensors.numpy import load_file

    safe, pickled = (folder / name for name in MODULE_WEIGHTS)
    try:
        if safe.exists() or not pickled.exists():
            return {key: value.astype(np.float32) for key, value in load_file(safe).items()}
        import torch

        tensors = torch.load(pickled, "cpu", weights_only=True)
        return {key: value.float().numpy() for key, value in tensors.items()}
    except Exception as error:  # Each format has its own ways of being damaged.
        raise StartupError(f"the weights in {folder} cannot be read: {error}") from error

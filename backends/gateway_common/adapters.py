"""Reads a LoRA adapter as PEFT saves it, and refuses one that is more than that."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gateway import ModelSettings, SettingError, StartupError
from gateway_common.control_vectors import SCALED
from gateway_common.sources import local_path, read_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.(lora_[AB]|base_layer)(?:\.default)?\.weight")
BEYOND_LORA = (
    *("use_dora", "use_qalora", "lora_bias", "modules_to_save", "trainable_token_indices"),
    *("layer_replication", "alora_invocation_tokens", "target_parameters", "arrow_config"),
)
CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq")
HUB_ID = re.compile(r"\w[\w.-]*/([\w.-]+)(:.*)?")
# What copies of one model add to its name.
REPACKAGING = re.compile(r"^meta-|-(gguf|hf|unsloth|bnb|[48]bit)\b")


@dataclass(frozen=True)
class Lora:
    """A layer adds `up @ down @ input` to its output. `up` has the scale in it."""

    down: NDArray[np.float32]
    up: NDArray[np.float32]
    base: NDArray[np.float32] | None = None
    """PEFT saves a copy of the output layer that an adapter targets."""

    def require_base(self, rows: Callable[[Sequence[int]], Any], tolerance: float) -> None:
        """`rows` gives some of those that the model itself has in that layer."""
        if self.base is None:
            return
        some = np.linspace(0, len(self.base) - 1, 512).astype(int).tolist()
        if np.linalg.norm(rows(some) - self.base[some]) > tolerance * np.linalg.norm(
            self.base[some]
        ):
            raise StartupError(
                "its copy of the output layer is not this model's. Merge it instead."
            )


@contextmanager
def naming_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        problem = error.problem if isinstance(error, SettingError) else str(error)
        raise SettingError(("adapters", name), problem) from error


def peft_folder(source: str) -> Path:
    if SCALED.fullmatch(source):
        raise StartupError("only llama.cpp applies this GGUF adapter. Give a PEFT folder.")
    if not (folder := Path(os.path.expanduser(source))).is_dir():
        from gateway_common import hub  # Its HTTP client is slow to import.

        folder = hub.fetch_file(source, CONFIG, None).parent
        hub.fetch_file(source, WEIGHTS, folder.name)
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            raise StartupError(f"{folder} has no {name}.")
    return folder


def read_config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = read_json(folder / CONFIG)
    return config


def read_peft(folder: Path, base: ModelSettings) -> dict[str, Lora]:
    """By the name of each layer in transformers."""
    import ml_dtypes  # noqa: F401  (Teaches numpy the bfloat16 type.)
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        _require_plain_lora(config := read_config(folder))
        _require_base(config, base)
        halves: dict[str, dict[str, NDArray[np.float32]]] = {}
        for key, tensor in load_file(folder / WEIGHTS).items():
            if not (found := TENSOR.fullmatch(key)) or tensor.ndim != 2:
                raise StartupError(f"it has the tensor '{key}', which is no linear layer's LoRA.")
            halves.setdefault(found[1], {})[found[2]] = tensor.astype(np.float32)
        layers = {name: _scaled(name, it, config) for name, it in halves.items()}
    except (KeyError, TypeError, ValueError, re.error, SafetensorError) as error:
        raise StartupError(f"{folder} is damaged: {error!r}") from error
    if not layers:
        raise StartupError(f"{folder / WEIGHTS} has no tensors.")
    return layers


def _scaled(name: str, tensors: Mapping[str, Any], config: Mapping[str, Any]) -> Lora:
    down, up, base = tensors["lora_A"], tensors["lora_B"], tensors.get("base_layer")
    if base is not None and base.shape != (len(up), down.shape[1]):
        raise ValueError(f"the copy of {name} has another shape")
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
    alpha, rank = next(own, config["lora_alpha"]), len(down)
    if up.shape[1] != rank or not (np.isfinite(down).all() and np.isfinite(up).all()):
        raise ValueError(f"the tensors of {name} do not fit together, or are not numbers")
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return Lora(down, up * np.float32(scale), base)


def _require_plain_lora(config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise StartupError(f"it is of the kind {kind}, and only LORA is applied.")
    found = [key for key in BEYOND_LORA if config.get(key)]
    found += ["bias"] * (config.get("bias", "none") != "none")
    found += ["init_lora_weights"] * str(config.get("init_lora_weights")).startswith(
        CHANGES_THE_BASE
    )
    if found:
        raise StartupError(f"its {found[0]} makes it more than a plain LoRA. Merge it instead.")


def _require_base(config: Mapping[str, Any], base: ModelSettings) -> None:
    """Fine-tunes of one model have the same shapes, so only their names on the hub can tell."""
    theirs = str(config.get("base_model_name_or_path"))
    found = [HUB_ID.fullmatch(each) for each in (theirs, base.source)]
    names = {REPACKAGING.sub("", each[1].lower()) for each in found if each}
    if len(names) > 1 and not local_path(base).exists():
        raise StartupError(
            f"it was trained on {theirs}, not on {base.source}. If those are one model, correct "
            f"base_model_name_or_path in a copy of its {CONFIG}."
        )

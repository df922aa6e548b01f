"""A checkpoint's files, fetched if need be and read by transformers."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from gateway import ModelSettings, SettingError, StartupError
from gateway_common import hub
from gateway_common.fingerprints import stamps
from gateway_common.inspection import OWN_WEIGHTS, checkpoint_footprint
from gateway_common.sources import (
    CONFIG,
    SMALL_FILES,
    TOKENIZER_FILES,
    checkpoint_folder,
    local_path,
    weight_files,
)
from gateway_torch.hub_kernels import OWN_ATTENTION
from gateway_torch.options import Options
from gateway_torch.quantization import quantize
from gateway_torch.threads import use_device

WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
Q8_0_BYTES = 34 / 32


@dataclass(frozen=True)
class Pretrained:
    settings: ModelSettings
    options: Options
    device: torch.device
    folder: Path
    is_cached: bool
    stamps: list[object]
    """From before it was read. A hub snapshot is known by its folder, and never changes."""

    def fetch(self, kind: Any, **arguments: Any) -> Any:
        arguments["trust_remote_code"] = self.options.trust_remote_code
        if local_path(self.settings).is_dir():
            return kind.from_pretrained(self.folder, **arguments)
        if self.is_cached:
            with suppress(OSError):  # The snapshot may lack a part of its weights.
                return kind.from_pretrained(self.folder, **arguments)
        return kind.from_pretrained(self.settings.source, revision=self.folder.name, **arguments)

    def fetch_weights(self) -> None:
        """Only those that transformers would take: it prefers safetensors."""
        names = [it for it in weight_files(self.settings) or () if OWN_WEIGHTS.fullmatch(it)]
        wanted = [it for it in names if it.endswith(".safetensors")] or names
        hub.fetch_files(self.settings.source, wanted, commit=self.folder.name)

    def tokenizer(self) -> Any:
        source = self.fetch(AutoTokenizer)
        if not source.encode("a", add_special_tokens=False):
            raise StartupError(f"{self.folder} has no tokenizer.")
        return source

    def model(self, kind: Any, config: Any) -> Any:
        # Most CPUs have no arithmetic for half precision, and emulate it many times more slowly.
        dtype = self.options.dtype
        if self.options.quantization:
            self._check_quantization(config)
            dtype = "auto"
        elif dtype == "auto" and self.device.type == "cpu":
            dtype = "float32"
        if not self.options.trust_remote_code and config._attn_implementation not in OWN_ATTENTION:
            config._attn_implementation = None
        packing = getattr(config, "quantization_config", None) or {}
        if self.device.type != "cpu" and packing.get("quant_method") == "compressed-tensors":
            packing["use_optimized_inference"] = True  # FP8 then stays FP8, where the GPU can.
        use_device(self.device)
        # Straight onto a GPU: the host may lack the room, and transformers picks kernels by it.
        place = {} if self.device.type == "cpu" else {"device_map": {"": self.device}}
        model, report = self.fetch(
            kind, config=config, dtype=dtype, output_loading_info=True, **place
        )
        if missing := sorted(
            key for key in report["missing_keys"] if not key.startswith("pooler.")
        ):
            raise StartupError(
                f"the checkpoint lacks {len(missing)} weights of a {type(model).__name__}, such as "
                f"{missing[0]}. It may not be a language model."
            )
        if self.options.quantization:
            quantize(model)
        return model.requires_grad_(False)

    def _check_quantization(self, config: Any) -> None:
        if self.device.type != "cpu":
            problem = f"it is for a CPU, and the model is on {self.device}. Set `device: cpu`."
        elif self.options.dtype not in ("auto", "float32"):
            problem = "it computes in float32. Leave `dtype` out."
        elif getattr(config, "quantization_config", None):
            problem = "the checkpoint is quantised already."
        else:
            return
        raise SettingError(("options", "quantization"), problem)


def find_checkpoint(settings: ModelSettings, options: Options, device: torch.device) -> Pretrained:
    folder = checkpoint_folder(settings)
    if not (folder / CONFIG).exists():
        raise SettingError(("source",), f"{folder} has no {CONFIG}.")
    _require_room(settings, options, device, folder)
    # transformers does without most small files in silence. They come before the weights, so that
    # a snapshot which has weights lacks none of them.
    is_cached = all(
        any(any(folder.glob(each)) for each in kind) for kind in (WEIGHTS, TOKENIZER_FILES)
    )
    if not is_cached and not local_path(settings).is_dir():
        hub.fetch_files(settings.source, SMALL_FILES, commit=folder.name)
    own = stamps([folder]) if local_path(settings).is_dir() else [str(folder)]
    return Pretrained(settings, options, device, folder, is_cached, list(own))


def _require_room(
    settings: ModelSettings, options: Options, device: torch.device, folder: Path
) -> None:
    is_cpu = device.type == "cpu"
    is_single = options.dtype == "float32" or (options.dtype == "auto" and is_cpu)
    width = 4 if is_single and not options.quantization else 2
    footprint = checkpoint_footprint(
        settings,
        folder,
        weight_width=Q8_0_BYTES if options.quantization else width,
        cache_width=width,
    )
    smaller = {}
    if is_cpu and not options.quantization:
        smaller["--quantization q8_0"] = footprint.weights * Q8_0_BYTES / width
    gpu_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
    footprint.require_room(settings, options, smaller.copy, gpu_bytes)

"""LoRA adapters and control vectors, as hooks on the layers of the one model that they share."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from gateway import ModelSettings, StartupError
from gateway_common.adapters import Lora, naming_adapter, peft_folder, read_peft
from gateway_common.control_vectors import SCALED, read_gguf_adapter

BASE_ERROR = 0.02  # Either copy may have been rounded to 8 bits.


class Adapters:
    active: str | None = None
    """The one that the next pass applies."""

    def __init__(self, model: Any, settings: ModelSettings) -> None:
        modules = dict(model.named_modules())
        by_layer = defaultdict[str, dict[str, tuple[Tensor, Tensor]]](dict)
        self.sources: list[Path] = []
        for name, source in settings.adapters.items():
            with naming_adapter(name):
                if SCALED.fullmatch(source) and self._add_control_vector(model, name, source):
                    continue
                self.sources.append(folder := peft_folder(source))
                for layer, lora in read_peft(folder, settings).items():
                    _require_fit(layer, modules.get(layer), lora)
                    lora.require_base(partial(_rows_of, modules[layer]), BASE_ERROR)
                    tensor = partial(torch.tensor, dtype=model.dtype, device=model.device)
                    by_layer[layer][name] = tensor(lora.down), tensor(lora.up)
        for layer, weights in by_layer.items():
            modules[layer].register_forward_hook(partial(self._add, weights))

    def _add_control_vector(self, model: Any, name: str, source: str) -> bool:
        config = model.config.get_text_config(decoder=True)
        ready = read_gguf_adapter(source, config.num_hidden_layers, config.hidden_size)
        if not ready or ready.directions is None:
            return False
        stacks = (it for it in model.get_decoder().modules() if isinstance(it, torch.nn.ModuleList))
        if not (layers := next((it for it in stacks if len(it) == len(ready.directions)), None)):
            raise StartupError("this model's layers cannot be found.")
        directions = torch.tensor(ready.directions, dtype=model.dtype, device=model.device)
        for layer, direction in zip(layers, directions, strict=True):
            layer.register_forward_hook(partial(self._steer, name, direction))
        self.sources.append(ready.path)
        return True

    def _steer(self, name: str, direction: Tensor, _: object, inputs: Any, output: Any) -> Any:
        if name != self.active:
            return output
        is_tuple = isinstance(output, tuple)
        return (output[0] + direction, *output[1:]) if is_tuple else output + direction

    def _add(
        self, weights: dict[str, tuple[Tensor, Tensor]], _: object, inputs: Any, output: Tensor
    ) -> Tensor:
        if not (own := weights.get(self.active or "")):
            return output
        down, up = own
        result: Tensor = output + inputs[0] @ down.T @ up.T
        return result


def _rows_of(module: Any, some: Sequence[int]) -> Any:
    return module.weight[list(some)].float().cpu().numpy()


def _require_fit(layer: str, module: Any, lora: Lora) -> None:
    if isinstance(module, torch.nn.Linear):
        shape = module.out_features, module.in_features
    elif isinstance(module, Conv1D):
        shape = module.nf, module.nx
    else:
        raise StartupError(f"it is for another base: this model has no linear layer {layer}.")
    if shape != (theirs := (len(lora.up), lora.down.shape[1])):
        raise StartupError(f"it is for another base: {layer} is {shape} here, and {theirs} there.")

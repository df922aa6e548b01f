"""Images through a model's own processor and encoder."""

import inspect
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from gateway import SplitImage, Tile, Vision
from gateway_torch.adapters import Adapters
from gateway_torch.threads import prepare_thread

TEXT_INPUTS = {"input_ids", "attention_mask"}
TILED_INPUTS = {"pixel_values", "pixel_attention_mask"}


class TorchVision(Vision):
    def __init__(self, model: Any, processor: Any, lora: Adapters, threads: int) -> None:
        """Raises `NotImplementedError` unless the model reads an image's rows as it does tokens."""
        self._model, self._processor, self._threads = model, processor, threads
        self._lora = lora
        self.placeholder = getattr(processor, "image_token", None)
        self._token = getattr(model.config, "image_token_id", None)
        encoder = getattr(model, "get_image_features", None)
        if not (self.placeholder and encoder) or self._token is None:
            raise NotImplementedError("its images do not take the place of tokens")
        if any(hasattr(each, "get_rope_index") for each in (model, model.base_model)):
            raise NotImplementedError("its images have positions of their own")
        inputs = self._process(np.zeros((64, 64, 3), np.uint8)).keys() - TEXT_INPUTS
        if others := inputs - inspect.signature(encoder).parameters.keys():
            raise NotImplementedError(f"its language model needs {min(others)} for an image")

    def split(self, pixels: NDArray[np.uint8], adapter: str | None) -> SplitImage:
        inputs = self._process(pixels)
        runs = groupby(inputs["input_ids"][0].tolist(), self._token.__eq__)
        parts: list[Tile | Sequence[int]] = [
            Tile(len(list(ids))) if is_image else list(ids) for is_image, ids in runs
        ]
        tiles = [at for at, part in enumerate(parts) if isinstance(part, Tile)]
        inputs = {key: value for key, value in inputs.items() if key not in TEXT_INPUTS}
        shape = inputs["pixel_values"].shape
        if len(shape) == 5 and shape[1] == len(tiles) and inputs.keys() <= TILED_INPUTS:

            def one(index: int) -> NDArray[np.float32]:
                own = {key: it[:, [tiles.index(index)]] for key, it in inputs.items()}
                return self._encode(own, adapter)

            return SplitImage(parts, one)
        whole = cache(lambda: self._encode(inputs, adapter))
        ends = [0, *accumulate(it.length if isinstance(it, Tile) else 0 for it in parts)]
        return SplitImage(parts, lambda index: whole()[ends[index] : ends[index + 1]].copy())

    def _process(self, pixels: NDArray[np.uint8]) -> dict[str, Any]:
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        images = [PIL.Image.fromarray(pixels)]
        return dict(self._processor(text=self.placeholder, images=images, **options))

    @torch.inference_mode()
    def _encode(self, inputs: dict[str, Any], adapter: str | None) -> NDArray[np.float32]:
        self._lora.active = adapter
        prepare_thread(self._threads, self._model.device)
        device, dtype = self._model.device, self._model.dtype
        moved = {
            k: it.to(device, dtype if it.is_floating_point() else None) for k, it in inputs.items()
        }
        output = self._model.get_image_features(**moved)
        features = getattr(output, "pooler_output", output)  # transformers 4 gives them bare.
        rows = torch.cat([each.reshape(-1, each.shape[-1]) for each in features])
        result: NDArray[np.float32] = rows.float().cpu().numpy()
        return result

"""An embedding model or a cross-encoder of transformers'."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gateway import ModelSettings, Tokenizer
from gateway_common.cores import usable_cores
from gateway_common.embedder import Embedder
from gateway_common.pooling import PoolingConfig
from gateway_torch.options import Options
from gateway_torch.quantization import precision_of
from gateway_torch.runner import TOLERANCES
from gateway_torch.threads import prepare_thread


class TorchEmbedder(Embedder):
    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        settings: ModelSettings,
        options: Options,
        recipe: PoolingConfig,
        trained: int,
    ) -> None:
        super().__init__(settings, options, recipe, trained)
        self.tokenizer = tokenizer
        self.tolerance = TOLERANCES[precision_of(model)]
        self._model = model
        self._device = model.device
        self._unpooled = 0
        if not recipe.pools_prompt:
            ids = self._read("")
            self._unpooled = len(ids) - (ids[-1] in tokenizer.control_tokens)
        self._threads = options.threads or usable_cores()
        self.check_weights()

    @torch.inference_mode()
    def embed(self, batch: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        prepare_thread(self._threads, self._device)
        padding, longest = getattr(self._model.config, "pad_token_id", None) or 0, len(batch[0])
        padded = [[*ids, *[padding] * (longest - len(ids))] for ids in batch]
        lengths = torch.tensor(list(map(len, batch)), device=self._device)
        mask = torch.arange(longest, device=self._device) < lengths[:, None]
        ids = torch.tensor(padded, device=self._device)
        if self.reranks:
            return self._score(batch, ids, mask)
        states = self._model(input_ids=ids, attention_mask=mask.long()).last_hidden_state.float()
        mask[:, : min(self._unpooled, longest - 1)] = False
        pooled = torch.cat([_pool(name, states, mask) for name in self._recipe.poolings], 1)
        rows: NDArray[np.float32] = pooled.cpu().numpy()
        return rows

    def _score(self, batch: Sequence[Any], ids: Tensor, mask: Tensor) -> NDArray[np.float32]:
        inputs = {"input_ids": ids, "attention_mask": mask.long()}
        if getattr(self._model.config, "type_vocab_size", 0) > 1:
            starts = torch.tensor([pair.second_at for pair in batch], device=self._device)
            places = torch.arange(ids.shape[1], device=self._device)
            inputs["token_type_ids"] = (places >= starts[:, None]).long()
        logits: NDArray[np.float32] = self._model(**inputs).logits.float().cpu().numpy()
        return logits

    def close(self) -> None:
        super().close()
        self._model = None
        if self._device.type != "cpu":
            torch.get_device_module(self._device).empty_cache()


def _pool(name: str, states: Tensor, mask: Tensor) -> Tensor:
    places = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    if name in ("cls", "last"):
        chosen = (mask * places if name == "last" else mask.int()).argmax(1)
        return states[range(len(states)), chosen]
    if name == "max":
        return states.masked_fill(~mask[..., None], torch.finfo(states.dtype).min).amax(1)
    weights = (mask * places if name == "weightedmean" else mask).float()
    total = weights.sum(1, keepdim=True).clamp(min=1e-9)
    divisor = total.sqrt() if name == "mean_sqrt_len_tokens" else total
    return (states * weights[..., None]).sum(1) / divisor

"""From thirty seconds of sound to the rows that the decoder listens to."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import gelu

from gateway import Hearing, Speech
from gateway_torch.threads import prepare_thread
from gateway_torch.whisper.attention import attend, split_heads


class WhisperHearing(Hearing):
    def __init__(self, model: Any, extractor: Any, cache_dtype: torch.dtype, threads: int) -> None:
        self._encoder, self._extractor = model.model.encoder, extractor
        self._cache_dtype, self._threads = cache_dtype, threads
        self.length = model.config.max_source_positions
        self.most_samples = extractor.n_samples

    @torch.inference_mode()
    def encode(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        encoder = self._encoder
        positions = encoder.embed_positions.weight
        prepare_thread(self._threads, positions.device)
        features = self._extractor(samples, sampling_rate=Speech.RATE, return_tensors="pt")
        convolved = gelu(encoder.conv2(gelu(encoder.conv1(features.input_features.to(positions)))))
        hidden = convolved[0].T.contiguous() + positions
        for layer in encoder.layers:
            own, normed = layer.self_attn, layer.self_attn_layer_norm(hidden)
            keys, values = keys_and_values(own, normed, self._cache_dtype)
            hidden += own.out_proj(attend(split_heads(own.q_proj(normed), own), keys, values))
            hidden += feed_forward(layer, hidden)
        rows: NDArray[np.float32] = encoder.layer_norm(hidden).float().cpu().numpy()
        return rows


def keys_and_values(attention: Any, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each head's lie together, since it reads them all at every step."""
    keys, values = (
        split_heads(project(rows), attention).to(dtype, memory_format=torch.contiguous_format)
        for project in (attention.k_proj, attention.v_proj)
    )
    return keys, values


def feed_forward(layer: Any, hidden: Tensor) -> Tensor:
    output: Tensor = layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(hidden))))
    return output

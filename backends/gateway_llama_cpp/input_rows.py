"""Makes embedding rows mean on llama.cpp what `inputs_embeds` means in transformers.

Some architectures scale their embeddings. transformers counts that as part of looking a token up,
and leaves given rows alone. llama.cpp, for some of those, scales given rows as well.
"""

import ctypes
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from gateway_llama_cpp.native import metadata
from gateway_llama_cpp.ready_made import parts_of

# These look at the ids in later layers too, or take no batch that mixes rows with tokens.
NEED_TOKENS = {
    *("cogvlm", "deepseek4", "deepseek41", "gemma3n", "gemma4", "graniteswitch"),
    *("inkling2", "inkling2_loop", "limite"),
}


class InputRows:
    def __init__(self, model: llama.llama_model_p, path: Path) -> None:
        self._path = path
        architecture = metadata(model, "general.architecture") or ""
        width = llama.llama_model_n_embd(model)
        self.width = None if architecture in NEED_TOKENS else width
        # Models that also read images take wider rows, which are zero beyond the width for text.
        self._padding = llama.llama_model_n_embd_inp(model) - width
        root, minicpm = math.sqrt(width), float(metadata(model, "minicpm.embedding_scale") or 12)
        scaled_again = {"gemma": root, "gemma2": root, "minicpm": minicpm, "minicpm3": 12}
        self._undo = np.float32(scaled_again.get(architecture, 1))
        self._lookup = np.float32(root) if architecture == "gemma3" else self._undo

    def for_batch(self, rows: NDArray[np.float32]) -> Iterator[llama.llama_embd]:
        """Each is valid until the next is asked for."""
        for row in np.pad(rows / self._undo, ((0, 0), (0, self._padding))):
            yield llama.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(row))

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Slow: the C API does not give the table out, so it is read from the file."""
        import gguf  # Serving has no use for it.

        files = (gguf.GGUFReader(self._path.with_name(name)) for name in parts_of(self._path.name))
        tensors = (tensor for file in files for tensor in file.tensors)
        table = next(tensor for tensor in tensors if tensor.name == "token_embd.weight")
        rows: NDArray[np.float32] = gguf.dequantize(table.data[list(tokens)], table.tensor_type)
        return rows * self._lookup

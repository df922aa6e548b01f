"""Makes embedding rows mean on llama.cpp what `inputs_embeds` means in transformers.

Some architectures scale their embeddings. transformers counts that as part of looking a token up,
and leaves given rows alone. llama.cpp, for some of those, scales given rows as well.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from gateway_common.gguf_names import parts_of
from gateway_llama_cpp.native import metadata

Table = Callable[[Sequence[int]], NDArray[np.float32]]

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
        return as_entries(np.pad(rows / self._undo, ((0, 0), (0, self._padding))))

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Slow: the C API does not give the table out, so it is read from the file."""
        return read_tables(self._path)["token_embd.weight"](tokens) * self._lookup


def as_entries(rows: NDArray[np.float32]) -> Iterator[llama.llama_embd]:
    rows = np.ascontiguousarray(rows, np.float32)
    start, pointer = rows.ctypes.data, ctypes.POINTER(ctypes.c_float)
    for address in range(start, start + rows.nbytes, rows.strides[0]):
        yield llama.llama_embd(ctypes.cast(address, pointer), 1, rows.shape[1])


def read_tables(path: Path) -> dict[str, Table]:
    """For each of a file's tensors, a function that gives some of its rows."""
    import gguf  # Few models have a use for it while serving.

    def rows(tensor: gguf.ReaderTensor, indexes: Sequence[int]) -> NDArray[np.float32]:
        return gguf.dequantize(tensor.data[list(indexes)], tensor.tensor_type)

    files = (gguf.GGUFReader(path.with_name(name)) for name in parts_of(path.name))
    return {tensor.name: partial(rows, tensor) for file in files for tensor in file.tensors}

"""An embedding model on llama.cpp's C API."""

from collections.abc import Sequence
from dataclasses import replace

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from gateway import ModelSettings, SettingError
from gateway_common.embedder import Embedder
from gateway_common.recipe import Recipe
from gateway_llama_cpp.model import LoadedModel, place
from gateway_llama_cpp.native import metadata, take_errors
from gateway_llama_cpp.options import Options
from gateway_llama_cpp.vocabulary import read_suffix

POOLINGS = {
    "mean": llama.LLAMA_POOLING_TYPE_MEAN,
    "cls": llama.LLAMA_POOLING_TYPE_CLS,
    "last": llama.LLAMA_POOLING_TYPE_LAST,
}


def is_for_embedding(model: LoadedModel) -> bool:
    family = metadata(model.handle, "general.architecture")
    pools = metadata(model.handle, f"{family}.pooling_type") not in (None, "0")
    return pools or metadata(model.handle, f"{family}.attention.causal") == "false"


class LlamaEmbedder(Embedder):
    def __init__(
        self, model: LoadedModel, settings: ModelSettings, options: Options, recipe: Recipe
    ) -> None:
        super().__init__(settings, options, recipe, llama.llama_model_n_ctx_train(model.handle))
        self.tokenizer = replace(model.tokenizer, prompt_suffix=read_suffix(model.handle))
        self.tolerance = model.tolerance
        self._model = model
        self._width = llama.llama_model_n_embd_out(model.handle)

        wanted = model.context_settings()
        # A text attends to all of itself, so it cannot be cut across passes.
        size = max(self._batch_tokens, self._context_length)
        size += -size % self._batch_texts  # llama.cpp asserts that they could share it evenly.
        wanted.n_ctx = wanted.n_batch = wanted.n_ubatch = size
        wanted.n_seq_max, wanted.embeddings = self._batch_texts, True
        if recipe.pooling:
            wanted.pooling_type = POOLINGS[recipe.pooling]
        self._context, self._batch = model.open_context(wanted)
        if llama.llama_pooling_type(self._context) not in POOLINGS.values():
            raise SettingError(("options", "pooling"), "the file names none that is supported.")
        self.check_weights()

    def embed(self, batch: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        if memory := llama.llama_get_memory(self._context):
            llama.llama_memory_clear(memory, False)
        llama.llama_batch_ext_clear(self._batch)
        for sequence, tokens in enumerate(batch):
            indexes = (llama.llama_batch_ext_add_token(self._batch, sequence, id) for id in tokens)
            for index in place(self._batch, indexes, 0):
                llama.llama_batch_ext_set_output_embd(self._batch, index, True)
        if code := llama.llama_process(self._context, llama.LLAMA_PROCESS_TYPE_DECODE, self._batch):
            raise RuntimeError(f"llama.cpp failed a batch with code {code}: {take_errors()}")
        rows = (llama.llama_get_embeddings_seq(self._context, at) for at in range(len(batch)))
        return np.array([row[: self._width] for row in rows], np.float32)

    def close(self) -> None:
        super().close()
        self._model.close()

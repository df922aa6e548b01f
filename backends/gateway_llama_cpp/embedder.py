"""An embedding model or a cross-encoder on llama.cpp's C API."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from gateway import ModelSettings, SettingError, StartupError
from gateway_common.embedder import Embedder
from gateway_common.pooling import PoolingConfig
from gateway_common.reranker import Pair
from gateway_llama_cpp.input_rows import as_entries, read_tables
from gateway_llama_cpp.model import LoadedModel, place
from gateway_llama_cpp.native import metadata, take_errors
from gateway_llama_cpp.options import Options
from gateway_llama_cpp.vocabulary import read_affixes, read_separator

POOLINGS = {
    "mean": llama.LLAMA_POOLING_TYPE_MEAN,
    "cls": llama.LLAMA_POOLING_TYPE_CLS,
    "last": llama.LLAMA_POOLING_TYPE_LAST,
}
# llama.cpp computes attention between all the texts of a batch, and masks most of it.
CPU_BATCH_TOKENS = 256


class LlamaEmbedder(Embedder):
    def __init__(
        self, model: LoadedModel, settings: ModelSettings, options: Options, recipe: PoolingConfig
    ) -> None:
        super().__init__(settings, options, recipe, llama.llama_model_n_ctx_train(model.handle))
        self.tokenizer = replace(model.tokenizer, prompt_suffix=read_affixes(model.handle)[1])
        self.tolerance = model.precision.tolerance
        if recipe.reranks and not (options.batch_tokens or model.is_on_gpu):
            self._batch_tokens = CPU_BATCH_TOKENS
        self._model, self.architecture = model, {**self.architecture, **model.footprint}
        self._width = llama.llama_model_n_embd_out(model.handle)
        self._second_segment: Callable[[Sequence[int]], NDArray[np.float32]] | None = None
        if recipe.reranks:
            self._prepare_to_rerank()

        wanted = model.context_settings()
        # A text attends to all of itself, so it cannot be cut across passes.
        size = max(self._batch_tokens, self._context_length)
        size += -size % self._batch_texts  # llama.cpp asserts that they could share it evenly.
        wanted.n_ctx = wanted.n_batch = wanted.n_ubatch = size
        wanted.n_seq_max, wanted.embeddings = self._batch_texts, True
        if recipe.poolings:
            wanted.pooling_type = POOLINGS[recipe.poolings[0]]
        elif recipe.reranks:
            wanted.pooling_type = llama.LLAMA_POOLING_TYPE_RANK
        self._context, self._batch = model.open_context(wanted)
        if not recipe.reranks and llama.llama_pooling_type(self._context) not in POOLINGS.values():
            raise SettingError(("options", "pooling"), "the file names none that is supported.")
        self.check_weights()

    def embed(self, batch: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        if memory := llama.llama_get_memory(self._context):
            llama.llama_memory_clear(memory, False)
        llama.llama_batch_ext_clear(self._batch)
        for sequence, tokens in enumerate(batch):
            positions = ((at, at, at, 0) for at in count())
            for index in place(self._batch, self._add(sequence, tokens), positions):
                llama.llama_batch_ext_set_output_embd(self._batch, index, True)
        if code := llama.llama_process(self._context, llama.LLAMA_PROCESS_TYPE_DECODE, self._batch):
            raise RuntimeError(f"llama.cpp failed a batch with code {code}: {take_errors()}")
        rows = (llama.llama_get_embeddings_seq(self._context, at) for at in range(len(batch)))
        return np.array([row[: self._width] for row in rows], np.float32)

    def _prepare_to_rerank(self) -> None:
        handle = self._model.handle
        if (
            llama.llama_model_chat_template(handle, b"rerank")
            or llama.llama_model_n_cls_out(handle) != 1
        ):
            raise StartupError("of rerankers, only cross-encoders with one output are served.")
        if "cls.weight" not in (tables := read_tables(self._model.path)):
            raise StartupError(
                "the file lacks the reranker's pooler, which llama.cpp's converter leaves out, so "
                "its scores would be wrong. Serve the checkpoint that it was made from."
            )
        self.separator, self._width = read_separator(handle), 1
        if int(metadata(handle, "tokenizer.ggml.token_type_count") or 0) > 1:
            # llama.cpp adds the first segment's embedding to every token, a document's too.
            words, shift = (
                tables["token_embd.weight"],
                np.diff(tables["token_types.weight"]([0, 1]), axis=0),
            )
            self._second_segment = lambda tokens: words(tokens) + shift

    def _add(self, sequence: int, tokens: Sequence[int]) -> Iterator[int]:
        second, batch = self._second_segment, self._batch
        cut = tokens.second_at if second and isinstance(tokens, Pair) else len(tokens)
        yield from (llama.llama_batch_ext_add_token(batch, sequence, id) for id in tokens[:cut])
        for row in as_entries(second(tokens[cut:])) if second and tokens[cut:] else ():
            yield llama.llama_batch_ext_add_embd(batch, sequence, row)

    def close(self) -> None:
        super().close()
        self._model.close()

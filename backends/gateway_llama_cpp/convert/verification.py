"""Tells whether an earlier release's conversion is what today's converter would write."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import tokenizers

from gateway_llama_cpp import keys
from gateway_llama_cpp.convert.checkpoint import Architecture
from gateway_llama_cpp.convert.weights import describe, tensors_of

TEXTS = ["", " a", "A  b\n\n\tc ", "It's 12345.67, Ünï e\u0301 ﬁ 東京 🦙!", "x_y(z);\r\n"]
TEMPLATE = "tokenizer.chat_template"
# Only llama.cpp's own tools read the rest of the tokenizer's keys.
COMPARED = (TEMPLATE, "tokenizer.ggml.token_type", keys.END_TOKENS, keys.TEMPLATE_VARIABLES)


def difference(path: Path, folder: Path, architecture: Architecture) -> str | None:
    """Names the first. The tensors are compared only if the checkpoint's are at hand."""
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError):
        return "whole content"
    writer = describe(folder, architecture, None)
    wanted = {key: field.value for key, field in writer.kv_data[0].items()}
    for key, value in wanted.items():
        field = reader.get_field(key)
        if not key.startswith((*COMPARED, f"{writer.arch}.")) or key.endswith("pooling_type"):
            continue
        if not (_is_same(field.contents(), value) if field else key != TEMPLATE):
            return key
    stored = reader.get_field(keys.TOKENIZER_JSON)
    if not stored or _behaviour(stored.contents()) != _behaviour(wanted[keys.TOKENIZER_JSON]):
        return "tokenizer"
    if any(folder.glob("model*.safetensors")):
        names = {each.name for each in tensors_of(folder, architecture)}
        if names != {each.name for each in reader.tensors}:
            return "tensors"
    return None


def _is_same(stored: Any, wanted: Any) -> bool:
    return bool(stored == (np.float32(wanted) if isinstance(wanted, float) else wanted))


def _behaviour(definition: str) -> object:
    """Two definitions may be written differently and split every text alike."""
    tokenizer = tokenizers.Tokenizer.from_str(definition)
    added = [each.content for each in tokenizer.get_added_tokens_decoder().values()]
    texts = [*TEXTS, *(f"a {each} b{each}c\n{each}\n" for each in added)]
    return tokenizer.get_vocab(), [each.ids for each in tokenizer.encode_batch(texts)]

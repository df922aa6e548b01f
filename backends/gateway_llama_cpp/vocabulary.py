"""A loaded GGUF's vocabulary, as the core's `Tokenizer`."""

import ctypes
import json
import threading
from functools import partial
from typing import Any

import llama_cpp as llama
import numpy as np
import tokenizers
from numpy.typing import NDArray

from gateway import Tokenizer
from gateway_common.affixes import affixes_of
from gateway_common.encoder_pool import LONG_TEXT, EncoderPool
from gateway_common.templates import joined
from gateway_llama_cpp import keys
from gateway_llama_cpp.native import metadata

CONTROL = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
# The older name of a key comes first.
INFILL_KEYS = {
    "prefix": ("prefix", "fim_pre"),
    "suffix": ("suffix", "fim_suf"),
    "middle": ("middle", "fim_mid"),
    "repository": ("fim_rep",),
    "file": ("fim_sep",),
    "padding": ("fim_pad",),
}


class NativeEncoder:
    def __init__(self, vocab: llama.llama_vocab_p) -> None:
        self._vocab: llama.llama_vocab_p | None = vocab
        # Encoding may be under way when the model is freed. A short text need not await a long one.
        self._locks = threading.Lock(), threading.Lock()

    def __call__(self, text: str, /, *, control: bool) -> list[int]:
        data = text.encode()
        size = len(data) + 8
        with self._locks[len(text) > LONG_TEXT]:
            while self._vocab:
                ids = (llama.llama_token * size)()
                count = llama.llama_tokenize(
                    self._vocab, data, len(data), ids, size, False, control
                )
                if count >= 0:
                    return list(ids[:count])
                size = -count
        raise RuntimeError("The model has been unloaded.")

    def close(self) -> None:
        with self._locks[0], self._locks[1]:
            self._vocab = None


class EmbeddedEncoder:
    """The checkpoint's own tokenizer. llama.cpp's imitations of those differ in the corners."""

    def __init__(self, definition: str) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_str(definition)

    def __call__(self, text: str, /, *, control: bool) -> list[int]:
        self._tokenizer.encode_special_tokens = not control
        # Unlike `encode`, this lets go of the GIL.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return list(encoding.ids)

    def affixes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        encode = self._tokenizer.encode
        return affixes_of(*(encode("a", add_special_tokens=adds).ids for adds in (False, True)))


def read_tokenizer(model: llama.llama_model_p, native: NativeEncoder) -> Tokenizer:
    vocab = vocab_of(model)
    tokens = range(llama.llama_vocab_n_tokens(vocab))
    pieces = [_piece(vocab, token) for token in tokens]
    attributes = [llama.llama_vocab_get_attr(vocab, token) for token in tokens]

    def having(attribute: int) -> frozenset[int]:
        return frozenset(token for token in tokens if attributes[token] & attribute)

    if stored := metadata(model, keys.END_TOKENS):
        end_tokens = json.loads(stored)
    else:
        # RWKV's files count a blank line as one, which would end a reply at its first paragraph.
        ends = (token for token in tokens if llama.llama_vocab_is_eog(vocab, token))
        end_tokens = [token for token in ends if not pieces[token].isspace()]
    bos, eos = llama.llama_vocab_bos(vocab), llama.llama_vocab_eos(vocab)
    if stored := metadata(model, keys.TEMPLATE_VARIABLES):
        variables = json.loads(stored)
    else:
        named = {"bos_token": bos, "eos_token": eos, "pad_token": llama.llama_vocab_pad(vocab)}
        variables = {name: pieces[token].decode() for name, token in named.items() if token >= 0}
    definition = metadata(model, keys.TOKENIZER_JSON)
    embedded = partial(EmbeddedEncoder, definition or "")
    first = embedded() if definition else None
    return Tokenizer(
        encode=EncoderPool(first, embedded) if first else native,
        pieces=pieces,
        end_tokens=frozenset(end_tokens),
        control_tokens=having(CONTROL),
        added_tokens=having(llama.LLAMA_TOKEN_ATTR_USER_DEFINED),
        prompt_prefix=read_affixes(model, first)[0],
        chat_template=joined(
            *(metadata(model, f"tokenizer.chat_template{end}") for end in ("", ".tool_use"))
        ),
        template_variables=variables,
        infill_tokens=_infill_tokens(model),
    )


def read_affixes(
    model: llama.llama_model_p, embedded: EmbeddedEncoder | None = None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The tokens that go before a text, and after one that is embedded."""
    if definition := metadata(model, keys.TOKENIZER_JSON):
        return (embedded or EmbeddedEncoder(definition)).affixes()
    vocab = vocab_of(model)
    bos = llama.llama_vocab_bos(vocab)
    prefix = (bos,) if llama.llama_vocab_get_add_bos(vocab) and bos >= 0 else ()
    if llama.llama_vocab_get_add_sep(vocab):
        return prefix, (llama.llama_vocab_sep(vocab),)
    return prefix, (llama.llama_vocab_eos(vocab),) if llama.llama_vocab_get_add_eos(vocab) else ()


def _infill_tokens(model: llama.llama_model_p) -> dict[str, int]:
    """Only those that the file names. llama.cpp would guess the others by their spelling."""
    found = {
        role: metadata(model, f"tokenizer.ggml.{key}_token_id")
        for role, names in INFILL_KEYS.items()
        for key in names
        if metadata(model, f"tokenizer.ggml.{key}_token_id")
    }
    size = llama.llama_vocab_n_tokens(vocab_of(model))
    return {role: int(id) for role, id in found.items() if id and 0 <= int(id) < size}


def read_separator(model: llama.llama_model_p) -> tuple[int, ...]:
    """What goes between a query and a document. RoBERTa's has both of these tokens."""
    vocab = vocab_of(model)
    end = [llama.llama_vocab_eos(vocab)] * llama.llama_vocab_get_add_eos(vocab)
    return *end, *[llama.llama_vocab_sep(vocab)] * llama.llama_vocab_get_add_sep(vocab)


def suppressed_tokens(model: llama.llama_model_p) -> NDArray[np.intp]:
    """Those that the file says must never be sampled."""
    count = ctypes.c_int32()
    tokens: Any = llama.llama_vocab_get_suppress_tokens(vocab_of(model), ctypes.pointer(count))
    return np.array(tokens[: count.value] if count.value else [], np.intp)


def vocab_of(model: llama.llama_model_p) -> llama.llama_vocab_p:
    vocab: Any = llama.llama_model_get_vocab(model)
    return llama.llama_vocab_p(vocab)


def _piece(vocab: llama.llama_vocab_p, token: int, size: int = 64) -> bytes:
    buffer: Any = ctypes.create_string_buffer(size)
    count = llama.llama_token_to_piece(vocab, token, buffer, size, 0, True)
    return _piece(vocab, token, -count) if count < 0 else bytes(buffer.raw[:count])

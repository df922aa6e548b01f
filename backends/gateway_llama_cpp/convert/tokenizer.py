"""Writes a checkpoint's tokenizer into a GGUF: in llama.cpp's terms, and also as it is."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
import tokenizers

from gateway_common.sources import CONFIG, read_json
from gateway_llama_cpp import keys
from gateway_llama_cpp.convert import loaded_tokenizer
from gateway_llama_cpp.convert.checkpoint import Architecture, UnconvertibleError

BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# The gateway encodes with the embedded tokenizer. These names serve llama.cpp's own tools.
PRE_TOKENIZERS = {
    '"individual_digits": true': "smollm",
    r"\\p{Lu}": "tekken",
    r"\\p{N}{1,3}": "llama-bpe",
    r"\\p{L}+|\\p{N}|": "qwen2",
    '"use_regex": true': "gpt-2",
}


def write_tokenizer(writer: gguf.GGUFWriter, folder: Path, architecture: Architecture) -> None:
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        read_json(folder / name, optional=True)  # transformers would not say which is damaged.
    loaded = loaded_tokenizer.load(folder)
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(loaded["definition"]))
    writer.add_string(keys.TOKENIZER_JSON, tokenizer.to_str())
    _write_vocabulary(writer, tokenizer, loaded["definition"], architecture.vocabulary)
    _write_special_tokens(writer, tokenizer, loaded["named"], folder, architecture.vocabulary)

    template = loaded["chat_template"]
    if architecture.has_vision and not (folder / "chat_template.jinja").exists():
        processors = read_json(folder / "chat_template.json", optional=True)
        template = processors.get("chat_template", template)
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)


def _write_vocabulary(
    writer: gguf.GGUFWriter, tokenizer: Any, definition: dict[str, Any], size: int
) -> None:
    sentencepiece = definition["model"].get("byte_fallback")
    wordpiece = isinstance(tokenizer.model, tokenizers.models.WordPiece)
    added = tokenizer.get_added_tokens_decoder()
    texts, kinds = [], []
    for token in range(size):
        text, kind = tokenizer.id_to_token(token), gguf.TokenType.NORMAL
        if text is None:
            text, kind = f"[PAD{token}]", gguf.TokenType.UNUSED
        elif token in added:
            kind = gguf.TokenType.CONTROL if added[token].special else gguf.TokenType.USER_DEFINED
        elif sentencepiece and BYTE_TOKEN.fullmatch(text):
            kind = gguf.TokenType.BYTE
        elif wordpiece:  # llama.cpp marks the start of a word, and not its continuation.
            text = text[2:] if text.startswith("##") else f"▁{text}"
        texts.append(text)
        kinds.append(kind)
    writer.add_token_list(texts)
    writer.add_token_types(kinds)

    if wordpiece:
        writer.add_tokenizer_model("bert")
        return
    if sentencepiece:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(token) for token in range(size)])
        return
    splitting = json.dumps(definition["pre_tokenizer"])
    if "ByteLevel" not in splitting:
        raise UnconvertibleError("a tokenizer that is neither byte-level nor SentencePiece")
    names = (name for sign, name in PRE_TOKENIZERS.items() if sign in splitting)
    # llama.cpp insists on a merge, and a vocabulary of bare bytes has none. No text has this one.
    merges = definition["model"]["merges"] or ["<no> <merge>"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(next(names, "default"))
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])


def _write_special_tokens(
    writer: gguf.GGUFWriter, tokenizer: Any, texts: dict[str, str], folder: Path, size: int
) -> None:
    writer.add_string(keys.TEMPLATE_VARIABLES, json.dumps(texts))
    ids = (tokenizer.token_to_id(texts.get(name, "")) for name in ("bos_token", "eos_token"))
    bos, eos = (id if id in range(size) else None for id in ids)
    if eos is not None:
        writer.add_eos_token_id(eos)
    around = tokenizer.encode("").ids
    if isinstance(tokenizer.model, tokenizers.models.WordPiece) and len(around) == 2:
        bos, separator = around
        writer.add_sep_token_id(separator)
    if bos is not None:
        writer.add_bos_token_id(bos)
    writer.add_add_bos_token(around[:1] == [bos])

    generation = read_json(folder / "generation_config.json", optional=True)
    ends = (generation or read_json(folder / CONFIG)).get("eos_token_id")
    end_tokens = {
        it for it in (eos, *(ends if isinstance(ends, list) else [ends])) if it in range(size)
    }
    writer.add_string(keys.END_TOKENS, json.dumps(sorted(end_tokens)))

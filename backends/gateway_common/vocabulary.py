"""A tokenizer of transformers', as the core's `Tokenizer`."""

import copy
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.convert_slow_tokenizer import bytes_to_unicode

from gateway import StartupError, Tokenizer
from gateway_common.affixes import affixes_of
from gateway_common.encoder_pool import EncoderPool
from gateway_common.templates import joined

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def load_tokenizer(source: str, **options: Any) -> tuple[Tokenizer, Any]:
    """A checkpoint's tokenizer and its text model's config, without its weights."""
    loaded = auto_tokenizer(source, **options)
    try:
        config = AutoConfig.from_pretrained(source, **options).get_text_config()
    except Exception as error:  # transformers has no exception classes of its own for these.
        raise _failure(f"the config of {source}", error) from error
    try:
        ends = GenerationConfig.from_pretrained(source, revision=options.get("revision", "main"))
    except OSError:
        ends = config
    return read_tokenizer(loaded, config.vocab_size, ends), config


def auto_tokenizer(source: str, **options: Any) -> Any:
    try:
        loaded = AutoTokenizer.from_pretrained(source, **options)
    except Exception as error:  # transformers has no exception classes of its own for these.
        raise _failure(f"the tokenizer of {source}", error) from error
    if not loaded.encode("a", add_special_tokens=False):
        raise StartupError(f"{source} has no tokenizer.")
    return loaded


def _failure(what: str, error: Exception) -> StartupError:
    first_line = str(error).strip().partition("\n")[0]
    return StartupError(f"{what} does not load: {first_line}")


def read_tokenizer(source: Any, size: int, config: Any) -> Tokenizer:
    """`size` is the width of the logits, and `config` may name further end tokens."""
    added = {token: each for token, each in source.added_tokens_decoder.items() if token < size}
    spell = _speller(source)
    pieces = [b""] * size
    for text, token in source.get_vocab().items():
        if token < size:
            pieces[token] = added[token].content.encode() if token in added else spell(text, token)
    control = {token for token, each in added.items() if each.special}
    ends = getattr(config, "eos_token_id", None)
    end_tokens = {source.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
    templates = source.chat_template
    templates = templates if isinstance(templates, dict) else {"default": templates}
    named = source.special_tokens_map.items()
    return Tokenizer(
        encode=EncoderPool(
            partial(_encode, source), lambda: partial(_encode, copy.deepcopy(source))
        ),
        pieces=pieces,
        end_tokens=frozenset(token for token in end_tokens if token in range(size)),
        control_tokens=frozenset(control),
        added_tokens=frozenset(added.keys() - control),
        prompt_prefix=affixes(source)[0],
        chat_template=joined(templates.get("default"), templates.get("tool_use")),
        template_variables={name: text for name, text in named if isinstance(text, str)},
    )


def _encode(source: Any, text: str, /, *, control: bool) -> list[int]:
    options = {"split_special_tokens": not control, "verbose": False}
    return list(source.encode(text, add_special_tokens=False, **options))


def _speller(source: Any) -> Callable[[str, int], bytes]:
    """From a token's name and id to its bytes, which `decode` loses where they are not UTF-8."""
    backend = getattr(source, "backend_tokenizer", None)
    decoder = json.dumps(json.loads(backend.to_str())["decoder"]) if backend else ""
    alphabet = bytes_to_unicode()  # type: ignore[no-untyped-call]
    byte_of = {character: byte for byte, character in alphabet.items()}
    anchor = source.encode("a", add_special_tokens=False)

    def decode(ids: list[int]) -> str:
        return str(source.decode(ids, clean_up_tokenization_spaces=False))

    def spell(text: str | bytes, token: int) -> bytes:
        if isinstance(text, bytes):
            return text
        if "ByteLevel" in decoder and byte_of.keys() >= set(text):
            return bytes(byte_of[character] for character in text)
        if byte := BYTE_TOKEN.fullmatch(text):
            return bytes.fromhex(byte[1])
        # After another token, since a tokenizer drops the space that begins a text.
        return decode([*anchor, token]).removeprefix(before).encode()

    before = decode(anchor)
    return spell


def affixes(source: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The tokens that it puts before a text, and after."""
    return affixes_of(*(source.encode("a", add_special_tokens=adds) for adds in (False, True)))

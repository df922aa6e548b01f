"""Checks that the converter understands a whole checkpoint. It needs no engine, and no weights."""

import json
import re
from contextlib import suppress
from pathlib import Path

from gateway import ModelSettings, StartupError
from gateway_common.pooling import MODULE_WEIGHTS, Pooling, PoolingConfig, find_pooling_config
from gateway_common.sources import checkpoint_folder, local_path, read_json
from gateway_llama_cpp.convert.checkpoint import (
    ADDED_TOKENS,
    SMALL_FILES,
    Architecture,
    UnconvertibleError,
)

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
HEAD, EMBEDDINGS = "lm_head.weight", "embed_tokens.weight"
UNUSED = re.compile(r"inv_freq$|position_ids$|^pooler\.|^cls\.")
VISION = re.compile(r"^(model\.)?(vision_model|connector)\.")
BERT_LAYER = (
    *("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)
POOLINGS = ("mean", "cls", "last")


def check_convertible(settings: ModelSettings, pooling: Pooling | None) -> Architecture:
    """The config comes first, so that little is fetched for a model that cannot be converted."""
    folder = checkpoint_folder(settings)
    architecture = Architecture.read(folder)
    if recipe := find_pooling_config(settings, pooling):
        _check_recipe(recipe)
    if (folder / "adapter_config.json").exists():
        raise UnconvertibleError("an adapter beside its weights")
    if local_path(settings).is_dir():
        _check_tokenizer(folder, architecture)
        check_tensors(_local_keys(folder), architecture, generates=not recipe)
        return architecture
    from gateway_common import hub  # Its HTTP client is slow to import.

    if not hub.is_cached(settings.source, "tokenizer.json", folder.name):
        hub.fetch_files(settings.source, [*SMALL_FILES, ADDED_TOKENS], commit=folder.name)
        hub.fetch_if_there(settings.source, "tokenizer.json", folder.name)
    if hub.is_cached(settings.source, "tokenizer.json", folder.name):
        _check_tokenizer(folder, architecture)
    keys = None
    with suppress(StartupError):  # The conversion checks them again.
        is_cached = any(folder.glob("model*.safetensors"))
        keys = _local_keys(folder) if is_cached else hub.tensor_names(settings.source, folder.name)
    if keys:
        check_tensors(keys, architecture, generates=not recipe)
    return architecture


def check_tensors(keys: list[str], architecture: Architecture, *, generates: bool) -> None:
    """They must be just those that transformers would load."""
    found = {
        language_key(key) for key in keys if not (architecture.has_vision and VISION.match(key))
    }
    expected = _bert_keys(architecture) if architecture.family == "bert" else _keys(architecture)
    if generates and architecture.family == "bert":
        raise UnconvertibleError("a BERT that generates text")
    if generates and not architecture.tied:
        expected.add(HEAD)
    for key in sorted(expected - found):
        raise UnconvertibleError(f"no tensor '{key}'")
    for key in sorted(found - expected - {HEAD}):
        if not UNUSED.search(key):
            raise UnconvertibleError(f"the tensor '{key}'")


def language_key(key: str) -> str:
    """As a bare language model of today would name it."""
    key = key.removeprefix("bert.").removeprefix("model.").removeprefix("text_model.")
    return key.replace(".gamma", ".weight").replace(".beta", ".bias")


def weight_files(folder: Path) -> list[Path]:
    """As in transformers, one whole file comes before an index that an earlier save has left."""
    index = {} if (folder / WHOLE).exists() else read_json(folder / INDEX, optional=True)
    names = sorted(set(index.get("weight_map", {}).values())) or [WHOLE]
    for name in names:
        if not (folder / name).exists():
            raise StartupError(f"{folder / name} is missing: the weights must be in safetensors.")
    return [folder / name for name in names]


def shapes_in(file: Path) -> dict[str, tuple[int, ...]]:
    """The safetensors library is not there until an engine is installed."""
    with file.open("rb") as opened:
        size = int.from_bytes(opened.read(8), "little")
        try:
            header = json.loads(opened.read(min(size, file.stat().st_size)))
            return {key: tuple(it["shape"]) for key, it in header.items() if key != "__metadata__"}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise StartupError(f"{file} is damaged: {error!r}") from error


def _local_keys(folder: Path) -> list[str]:
    return [key for file in weight_files(folder) for key in shapes_in(file)]


def _keys(architecture: Architecture) -> set[str]:
    linear = [f"self_attn.{it}_proj" for it in "qkvo"]
    linear += [f"mlp.{it}_proj" for it in ("gate", "up", "down")]
    norms = ["input_layernorm", "post_attention_layernorm"]
    if architecture.family == "qwen3":
        norms += ["self_attn.q_norm", "self_attn.k_norm"]
    own = [f"{name}.weight" for name in linear + norms]
    own += [f"{name}.bias" for name in linear if name.rpartition(".")[2] in architecture.biased]
    layers = {f"layers.{at}.{name}" for at in range(architecture.layers) for name in own}
    return {EMBEDDINGS, "norm.weight", *layers}


def _bert_keys(architecture: Architecture) -> set[str]:
    layers = range(architecture.layers)
    biased = [f"encoder.layer.{at}.{name}" for at in layers for name in BERT_LAYER]
    biased.append("embeddings.LayerNorm")
    if architecture.reranks:
        biased += ["pooler.dense", "classifier"]
    tables = {f"embeddings.{it}_embeddings.weight" for it in ("word", "position", "token_type")}
    return tables | {f"{name}.{end}" for name in biased for end in ("weight", "bias")}


def _check_recipe(recipe: PoolingConfig) -> None:
    if recipe.reranks:
        return
    if len(recipe.poolings) > 1 or recipe.poolings[0] not in POOLINGS:
        raise UnconvertibleError(f"the pooling {' and '.join(recipe.poolings)}")
    if not recipe.pools_prompt:
        raise UnconvertibleError("a pooling that leaves out the prompt")
    for module in recipe.modules:
        safe, pickled = ((module.folder / name).exists() for name in MODULE_WEIGHTS)
        if pickled and not safe:
            raise UnconvertibleError(f"a {module.kind} module that is not in safetensors")


def _check_tokenizer(folder: Path, architecture: Architecture) -> None:
    if not (folder / "tokenizer.json").exists():
        raise UnconvertibleError("no tokenizer.json")
    definition = read_json(folder / "tokenizer.json")
    model = definition.get("model") or {}
    kind = "WordPiece" if architecture.family == "bert" else "BPE"
    if model.get("type", kind) != kind or not isinstance(model.get("vocab"), dict):
        raise UnconvertibleError(f"a tokenizer that is not {kind}")
    is_byte_level = "ByteLevel" in str(definition.get("pre_tokenizer"))
    if kind == "BPE" and not (model.get("byte_fallback") or is_byte_level):
        raise UnconvertibleError("a tokenizer that is neither byte-level nor SentencePiece")

"""Writes a checkpoint's tensors as a GGUF file, holding one in memory at a time."""

import ctypes
import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import gguf
import llama_cpp as llama
import ml_dtypes  # noqa: F401  (Teaches numpy the bfloat16 type.)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from gateway import SettingError, StartupError
from gateway_common.cores import usable_cores
from gateway_common.recipe import read_recipe
from gateway_common.sources import CONFIG
from gateway_llama_cpp.convert.checkpoint import (
    FAMILIES,
    Architecture,
    UnconvertibleError,
    read_json,
)
from gateway_llama_cpp.convert.tokenizer import write_tokenizer
from gateway_llama_cpp.native import logger, take_errors

UNUSED = re.compile(r"inv_freq$|position_ids$|^(bert\.)?pooler\.|^cls\.")
VISION = re.compile(r"^model\.(vision_model|connector)\.")
RANKING_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}
# llama.cpp adds these to activations, which it can do only in float32.
ADDED = ("position_embd.weight", "token_types.weight", "v.position_embd.weight")


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]


def write_gguf(folder: Path, architecture: Architecture, path: Path, *, half: bool) -> None:
    tensors = list(_tensors(folder, architecture))
    with closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_kind(architecture)])) as writer:
        _write_sizes(writer, architecture)
        if architecture.family == "bert":
            _write_encoder(writer, architecture, folder)
        else:
            _write_decoder(writer, architecture)
        write_tokenizer(writer, folder, architecture)
        write_tensors(writer, tensors, half=half)


def write_tensors(writer: gguf.GGUFWriter, tensors: list[Tensor], *, half: bool) -> None:
    """This ends the file."""
    halved = (half and len(each.shape) == 2 and each.name not in ADDED for each in tensors)
    types = [np.dtype("f2" if is_halved else "f4") for is_halved in halved]
    sizes = [
        math.prod(each.shape) * kind.itemsize for each, kind in zip(tensors, types, strict=True)
    ]
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16 if half else gguf.LlamaFileType.ALL_F32)
    for tensor, kind, size in zip(tensors, types, sizes, strict=True):
        writer.add_tensor_info(tensor.name, tensor.shape, kind, size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    with tqdm(
        desc="Converting", total=sum(sizes), unit="B", unit_scale=True, disable=None
    ) as progress:
        for tensor, kind, size in zip(tensors, types, sizes, strict=True):
            writer.write_tensor_data(tensor.read().astype(kind))
            progress.update(size)


def quantize(source: Path, target: Path, quantization: Literal["q8_0", "q4"]) -> None:
    logger.info("Quantising to %s", quantization)
    settings = llama.llama_model_quantize_default_params()
    types = {"q8_0": llama.LLAMA_FTYPE_MOSTLY_Q8_0, "q4": llama.LLAMA_FTYPE_MOSTLY_Q4_K_M}
    settings.ftype = types[quantization]
    settings.nthread = usable_cores()
    if llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise StartupError(f"llama.cpp could not quantise it: {take_errors()}")


def _kind(architecture: Architecture) -> gguf.MODEL_ARCH:
    return gguf.MODEL_ARCH[FAMILIES[architecture.family].name.upper()]


def _write_sizes(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    writer.add_vocab_size(architecture.vocabulary)
    writer.add_context_length(architecture.context)
    writer.add_embedding_length(architecture.width)
    writer.add_feed_forward_length(architecture.feed_forward)
    writer.add_block_count(architecture.layers)
    writer.add_head_count(architecture.heads)


def _write_encoder(writer: gguf.GGUFWriter, architecture: Architecture, folder: Path) -> None:
    writer.add_layer_norm_eps(architecture.norm_epsilon)
    writer.add_causal_attention(False)
    writer.add_token_type_count(read_json(folder / CONFIG).get("type_vocab_size", 2))
    if architecture.reranks:
        return writer.add_pooling_type(gguf.PoolingType.RANK)
    # For whoever is given only this file. With a pooling that we lack, they must name one.
    with suppress(SettingError):
        writer.add_pooling_type(gguf.PoolingType[str(read_recipe(folder).pooling).upper()])


def _write_decoder(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    writer.add_head_count_kv(architecture.kv_heads)
    writer.add_key_length(architecture.head_width)
    writer.add_value_length(architecture.head_width)
    writer.add_layer_norm_rms_eps(architecture.norm_epsilon)
    writer.add_rope_dimension_count(architecture.head_width)
    writer.add_rope_freq_base(architecture.rope_theta)
    if architecture.rope_type == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(architecture.rope["factor"])


def _tensors(folder: Path, architecture: Architecture) -> Iterator[Tensor]:
    names = gguf.get_tensor_name_map(_kind(architecture), architecture.layers)
    for file, key, shape in stored(folder):
        layer, _, end = language_key(key).rpartition(".")
        if architecture.reranks and layer in RANKING_HEAD:
            name: str | None = f"{RANKING_HEAD[layer]}.{end}"
        elif UNUSED.search(key) or VISION.search(key) or (layer == "lm_head" and architecture.tied):
            continue
        else:
            name = names.get_name(language_key(key), try_suffixes=(".weight", ".bias"))
        if name is None:
            raise UnconvertibleError(f"the tensor '{key}'")
        yield Tensor(name, shape, partial(_read, file, key, architecture))
    if architecture.rope_type == "llama3":
        divisors = _llama3_divisors(architecture)
        yield Tensor("rope_freqs.weight", divisors.shape, lambda: divisors)


def language_key(key: str) -> str:
    """As a language model of today would name it, with no other model around it."""
    key = key.removeprefix("bert.").replace(".text_model.", ".")
    return key.replace(".gamma", ".weight").replace(".beta", ".bias")


def stored(folder: Path) -> Iterator[tuple[Path, str, tuple[int, ...]]]:
    """The file, the key and the shape of each tensor."""
    return ((file, *each) for file in _weight_files(folder) for each in _shapes(file).items())


def _weight_files(folder: Path) -> list[Path]:
    index = read_json(folder / "model.safetensors.index.json", optional=True)
    names = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
    for name in names:
        if not (folder / name).exists():
            raise StartupError(f"{folder / name} is missing: the weights must be in safetensors.")
    return [folder / name for name in names]


def _shapes(file: Path) -> dict[str, tuple[int, ...]]:
    try:
        with safe_open(file, "numpy") as weights:
            keys = weights.keys()
            return {key: tuple(weights.get_slice(key).get_shape()) for key in keys}
    except SafetensorError as error:
        raise StartupError(f"{file} is damaged: {error}") from error


def read_tensor(file: Path, key: str) -> NDArray[Any]:
    with safe_open(file, "numpy") as weights:
        tensor: NDArray[Any] = weights.get_tensor(key)
    return tensor


def with_neighbours_paired(tensor: NDArray[Any], head_width: int) -> NDArray[Any]:
    halves = tensor.reshape(-1, 2, head_width // 2, *tensor.shape[1:])
    return halves.swapaxes(1, 2).reshape(tensor.shape)


def _read(file: Path, key: str, architecture: Architecture) -> NDArray[Any]:
    tensor = read_tensor(file, key)
    if FAMILIES[architecture.family].pairs_neighbours and (".q_proj." in key or ".k_proj." in key):
        return with_neighbours_paired(tensor, architecture.head_width)
    return tensor


def _llama3_divisors(architecture: Architecture) -> NDArray[np.float64]:
    """Llama 3.1 slows its low rotary frequencies, keeps its high ones, and blends in between."""
    rope, width = architecture.rope, architecture.head_width
    frequencies = architecture.rope_theta ** (-np.arange(0, width, 2) / width)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]))

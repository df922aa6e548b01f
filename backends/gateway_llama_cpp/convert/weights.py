"""Writes a checkpoint's tensors as a GGUF file, holding one in memory at a time."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import gguf
import llama_cpp as llama
import ml_dtypes  # noqa: F401  (Teaches numpy the bfloat16 type.)
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from tqdm import tqdm

from gateway import StartupError
from gateway_common.cores import usable_cores
from gateway_common.pooling import read_pooling_config
from gateway_common.sources import CONFIG, read_json
from gateway_llama_cpp.convert.checkpoint import (
    FAMILIES,
    Architecture,
    UnconvertibleError,
)
from gateway_llama_cpp.convert.inventory import (
    EMBEDDINGS,
    HEAD,
    POOLINGS,
    UNUSED,
    VISION,
    check_tensors,
    language_key,
    shapes_in,
    weight_files,
)
from gateway_llama_cpp.convert.tokenizer import write_tokenizer
from gateway_llama_cpp.native import logger, take_errors

RANKING_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}
# llama.cpp adds these to activations, which it can do only in float32.
ADDED = ("position_embd.weight", "token_types.weight", "v.position_embd.weight")


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]


def write_gguf(folder: Path, architecture: Architecture, path: Path, *, half: bool) -> None:
    tensors = list(tensors_of(folder, architecture))
    with closing(describe(folder, architecture, path)) as writer:
        write_tensors(writer, tensors, half=half)


def describe(folder: Path, architecture: Architecture, path: Path | None) -> gguf.GGUFWriter:
    """A writer that has all the metadata, and has written nothing yet."""
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_kind(architecture)])
    _write_sizes(writer, architecture)
    if architecture.family == "bert":
        _write_encoder(writer, architecture, folder)
    else:
        _write_decoder(writer, architecture)
    write_tokenizer(writer, folder, architecture)
    return writer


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
    # For whoever is given only this file. With a pooling that it cannot name, they must name one.
    pooling, *others = read_pooling_config(folder).poolings
    if pooling in POOLINGS and not others:
        writer.add_pooling_type(gguf.PoolingType[pooling.upper()])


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


def tensors_of(folder: Path, architecture: Architecture) -> Iterator[Tensor]:
    names = gguf.get_tensor_name_map(_kind(architecture), architecture.layers)
    every = list(stored(folder))
    check_tensors([key for _, key, _ in every], architecture, generates=False)
    places = {language_key(key): (file, key) for file, key, _ in every}
    # transformers ties the two only if they are equal.
    is_tied = architecture.tied and HEAD in places
    if is_tied:
        is_tied = np.array_equal(read_tensor(*places[HEAD]), read_tensor(*places[EMBEDDINGS]))
    for file, key, shape in every:
        own = language_key(key)
        layer, _, end = own.rpartition(".")
        if architecture.reranks and layer in RANKING_HEAD:
            name: str | None = f"{RANKING_HEAD[layer]}.{end}"
        elif UNUSED.search(own) or VISION.match(key) or (own == HEAD and is_tied):
            continue
        else:
            name = gguf_name(names, own)
        if name is None:
            raise UnconvertibleError(f"the tensor '{key}'")
        yield Tensor(name, shape, partial(_read, file, key, architecture))
    if architecture.rope_type == "llama3":
        divisors = _llama3_divisors(architecture)
        yield Tensor("rope_freqs.weight", divisors.shape, lambda: divisors)


def gguf_name(names: gguf.TensorNameMap, key: str) -> str | None:
    """Of a tensor or a layer, from its `language_key`."""
    ends = ".weight", ".bias"
    return names.get_name(f"model.{key}", ends) or names.get_name(key, ends)


def stored(folder: Path) -> Iterator[tuple[Path, str, tuple[int, ...]]]:
    """The file, the key and the shape of each tensor."""
    return ((file, *each) for file in weight_files(folder) for each in shapes_in(file).items())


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

"""Writes the encoder for images of an Idefics3 checkpoint, such as SmolVLM's, as an `mmproj`."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import gguf

from gateway_common.sources import CONFIG, read_json
from gateway_llama_cpp.convert.checkpoint import (
    PREPROCESSOR,
    Architecture,
    UnconvertibleError,
)
from gateway_llama_cpp.convert.inventory import VISION
from gateway_llama_cpp.convert.weights import Tensor, read_tensor, stored, write_tensors

# transformers' defaults, which a config leaves out.
USUAL = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
}


def write_mmproj(folder: Path, architecture: Architecture, path: Path, *, half: bool) -> None:
    config, preprocessor = read_json(folder / CONFIG), _preprocessor(folder)
    vision = USUAL | config["vision_config"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    tensors = []
    for file, key, shape in stored(folder):
        if VISION.search(key):
            if not (name := names.get_name(key, try_suffixes=(".weight", ".bias"))):
                raise UnconvertibleError(f"the tensor '{key}'")
            tensors.append(Tensor(name, shape, partial(read_tensor, file, key)))
    with closing(gguf.GGUFWriter(path, "clip")) as writer:
        writer.add_type("mmproj")
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type("idefics3")
        writer.add_vision_projection_dim(architecture.width)
        writer.add_vision_projector_scale_factor(config.get("scale_factor", 2))
        writer.add_vision_use_gelu(True)
        writer.add_vision_image_size(vision["image_size"])
        writer.add_vision_patch_size(vision["patch_size"])
        writer.add_vision_embedding_length(vision["hidden_size"])
        writer.add_vision_feed_forward_length(vision["intermediate_size"])
        writer.add_vision_block_count(vision["num_hidden_layers"])
        writer.add_vision_head_count(vision["num_attention_heads"])
        writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
        writer.add_vision_preproc_image_size(preprocessor["size"]["longest_edge"])
        writer.add_vision_image_mean(preprocessor["image_mean"])
        writer.add_vision_image_std(preprocessor["image_std"])
        write_tensors(writer, tensors, half=half)


def _preprocessor(folder: Path) -> dict[str, Any]:
    """transformers 5 saves it within the processor's file."""
    within = read_json(folder / "processor_config.json", optional=True).get("image_processor")
    return dict(within or read_json(folder / PREPROCESSOR))

"""GGUF files: the converter's, and as other people's tools would have written them."""

import re
from functools import cache
from types import SimpleNamespace

import gguf
import numpy as np
import torch

from gateway import ModelSettings
from gateway_llama_cpp import keys
from gateway_llama_cpp.convert.tokenizer import write_tokenizer
from gateway_llama_cpp.options import Options
from gateway_llama_cpp.source import find_gguf
from tests.support.reference import Reference

OURS = (keys.TOKENIZER_JSON, keys.END_TOKENS, keys.TEMPLATE_VARIABLES)


def convert(source, **options):
    return find_gguf(ModelSettings(source=str(source)), Options(**options))


def rewrite(source, target, add=lambda writer: None, **splitting):
    """Without the converter's own keys, so that llama.cpp's tokenizer is used."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, "llama", **splitting)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name not in (*OURS, "general.architecture"):
            item_type = field.types[1] if len(field.types) > 1 else None
            writer.add_key_value(name, field.contents(), field.types[0], item_type)
    add(writer)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    return finish(writer, target)


@cache
def as_gguf(folder, head=None):
    """A tiny Mamba, Gemma, MiniCPM or Qwen 3.5, none of which the converter takes.

    `head` is the projection of an MTP head, whose layer is a copy of the model's last.
    """
    path = folder.with_suffix(".gguf" if head is None else ".mtp.gguf")
    model = Reference(folder).model
    config, weights = model.config, dict(model.named_parameters())
    last, blocks = config.num_hidden_layers - 1, config.num_hidden_layers + (head is not None)
    name = config.model_type.removesuffix("_text").replace("granite", "minicpm")
    name = name.replace("3_5", "35")
    writer = gguf.GGUFWriter(path, name)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(blocks)
    describers = {"mamba": _describe_mamba, "minicpm": _describe_minicpm, "qwen35": _describe_qwen}
    describers.get(name, _describe_gemma)(writer, config)
    architecture = SimpleNamespace(vocabulary=config.vocab_size, family=name, has_vision=False)
    write_tokenizer(writer, folder, architecture)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper()], blocks)
    if head is not None:
        writer.add_nextn_predict_layers(1)
        own = model.model.layers[last].named_parameters(f"model.layers.{last + 1}")
        weights |= dict(own)
        ones = torch.ones(config.hidden_size)
        for key, weight in {"eh_proj": head, "enorm": ones, "hnorm": ones}.items():
            writer.add_tensor(f"blk.{last + 1}.nextn.{key}.weight", weight.numpy())
    for key, weight in weights.items():
        if key.endswith("A_log"):
            weight = -torch.exp(weight)
        elif key.endswith("norm.weight") and name.startswith(("gemma", "qwen")):
            weight = weight + ("linear_attn" not in key)
        elif key.endswith(("q_proj.weight", "k_proj.weight")) and name == "minicpm":
            half = config.hidden_size // config.num_attention_heads // 2
            weight = weight.view(-1, 2, half, config.hidden_size).transpose(1, 2).flatten(0, 2)
        key = key.replace(".dt_bias", ".dt_proj.bias")
        target = names.get_name(key, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(target, weight.detach().squeeze().numpy())
    return finish(writer, path)


def _describe_mamba(writer, config):
    writer.add_feed_forward_length(0)
    writer.add_head_count(0)
    writer.add_layer_norm_rms_eps(config.layer_norm_epsilon)
    writer.add_ssm_conv_kernel(config.conv_kernel)
    writer.add_ssm_inner_size(config.intermediate_size)
    writer.add_ssm_state_size(config.state_size)
    writer.add_ssm_time_step_rank(config.time_step_rank)


def _describe_attention(writer, config):
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _describe_minicpm(writer, config):
    """transformers' Granite is Llama with MiniCPM's three scales, so it stands for that."""
    _describe_attention(writer, config)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)


def _describe_qwen(writer, config):
    """With as many value heads as key heads, so that their order is transformers'."""
    _describe_attention(writer, config)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_value_head_dim * config.linear_num_value_heads)
    writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(rotated := config.head_dim // 4)
    writer.add_rope_dimension_sections([rotated // 4, rotated // 8, rotated // 8, 0])


def _describe_gemma(writer, config):
    _describe_attention(writer, config)
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern(config.layer_types.index("full_attention") + 1)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    if config.model_type == "gemma2":
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
    else:
        writer.add_rope_freq_base(config.rope_parameters["full_attention"]["rope_theta"])


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def copy_without(source, path, names):
    """The same file without those tensors."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    _copy_keys(reader, writer)
    for tensor in reader.tensors:
        if tensor.name not in names:
            writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def with_experts(source, path, count=4):
    """A Llama in floats as a Mixtral, whose experts are copies of its MLP."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "llama")
    _copy_keys(reader, writer)
    writer.add_expert_count(count)
    writer.add_expert_used_count(2)
    for tensor in reader.tensors:
        name = re.sub(r"(ffn_(gate|up|down))\.", r"\1_exps.", tensor.name)
        writer.add_tensor(
            name, tensor.data if name == tensor.name else np.stack([tensor.data] * count)
        )
        if "ffn_gate" in name:
            writer.add_tensor(name.replace("exps", "inp"), tensor.data[:count].astype("f4"))
    return finish(writer, path)


def _copy_keys(reader, writer):
    for key, field in reader.fields.items():
        if key != "general.architecture" and not key.startswith("GGUF."):
            writer.add_key_value(key, field.contents(), *field.types)

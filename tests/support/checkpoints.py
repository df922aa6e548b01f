"""Tiny random-weight checkpoints, saved by transformers."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download

from gateway.testing.scripted import TEMPLATE
from tests.support.lazy import torch, transformers

TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
}
WINDOW = 10
MIXED_LAYERS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "qwen2": {"use_sliding_window": True, **MIXED_LAYERS},
    "qwen3": {"head_dim": 32},
    "gemma2": {"head_dim": 16, "query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0}
    | MIXED_LAYERS,
    "gemma3_text": {"head_dim": 16, "query_pre_attn_scalar": 16, **MIXED_LAYERS},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, **MIXED_LAYERS},
    "granite": {"embedding_multiplier": 12.0, "residual_multiplier": 1.2 / 2**0.5}
    | {"logits_scaling": 2.0, "attention_multiplier": 16**-0.5},
    "mamba": {"intermediate_size": 128},
    "rwkv": {"attention_hidden_size": 64},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "bloom": {},
    "openai-gpt": {},
}


def save_checkpoint(folder, tokenizer, model_type="llama", *, shard="1GB", **config):
    torch.manual_seed(0)
    special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = {
        **TINY,
        "vocab_size": len(tokenizer),
        **special,
        **ARCHITECTURES.get(model_type, {}),
    } | config
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **config)
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained(folder, max_shard_size=shard)
    tokenizer.save_pretrained(folder)
    return folder


def confine_to_letters(folder):
    """Makes a model babble in lower case, as the scripted one does."""
    from safetensors.torch import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    head = torch.zeros_like(weights["lm_head.weight"])
    head[ord("a") : ord("z") + 1] = 8 * weights["lm_head.weight"][:26]
    save_file(weights | {"lm_head.weight": head}, folder / "model.safetensors")
    return folder


def declared_as(dtype, source, folder):
    """The same checkpoint, whose config names another dtype."""
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "*.safetensors"])
    for file in Path(source).iterdir():
        (folder / file.name).symlink_to(file)
    config = json.loads((path := folder / "config.json").read_text())
    path.unlink()
    path.write_text(json.dumps(config | {"dtype": dtype, "torch_dtype": dtype}))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def byte_tokenizer(words=()):
    """The scripted runner's vocabulary and template, as transformers would load them."""
    import tokenizers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    alphabet = bytes_to_unicode()
    pieces = [*(alphabet[byte] for byte in range(256)), *words]
    model = tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, [])
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "<end>"])
    inner.add_tokens(["<think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="<end>", chat_template=TEMPLATE
    )

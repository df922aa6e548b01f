"""Tiny random-weight checkpoints, saved by transformers."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
}


def save_checkpoint(folder, tokenizer, model_type="llama", *, shard="1GB", **config):
    torch.manual_seed(0)
    special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = {**TINY, "vocab_size": len(tokenizer), **special, **config}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **config))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained(folder, max_shard_size=shard)
    tokenizer.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))

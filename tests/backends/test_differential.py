"""Tiny checkpoints, varied as their libraries' loaders allow, against those libraries.

`auto` and torch must give the library's result. The others must too, or refuse and say why.
"""

import json
import random
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from gateway import StartupError
from tests.support.checkpoints import TINY, byte_tokenizer, edit_json, save_checkpoint
from tests.support.engines import serving
from tests.support.reference import Reference

TEXT = "the <|mark|> fox,  É 12"
WORDS = ["the quick brown fox jumps over the lazy dog, query: 12"]


def edit_weights(folder, change):
    change(weights := load_file(folder / "model.safetensors"))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def without_keys(*names):
    def change(folder):
        own = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({k: own[k] for k in own.keys() - names}))

    return change


def with_tensor(name, *shape):
    return lambda folder: edit_weights(folder, lambda it: it.update({name: torch.randn(shape)}))


def marker_in_the_config(folder):
    size = len(transformers.AutoTokenizer.from_pretrained(folder))
    marker = {"content": "<|mark|>", "special": True, "lstrip": True, "normalized": False}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={size: marker})


def marker_in_an_older_file(folder):
    size = len(transformers.AutoTokenizer.from_pretrained(folder))
    (folder / "added_tokens.json").write_text(json.dumps({"<|mark|>": size}))


def framed(single):
    def change(folder):
        inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        texts = [inner.id_to_token(id) for id in sorted(inner.get_added_tokens_decoder())[:2]]
        marks = [(text, inner.token_to_id(text)) for text in texts]
        template = single.format(*texts)
        inner.post_processor = tokenizers.processors.TemplateProcessing(template, None, marks)
        inner.save(str(folder / "tokenizer.json"))

    return change


def tokenizer_class(name):
    return lambda folder: edit_json(folder / "tokenizer_config.json", tokenizer_class=name)


def leftovers(folder):
    (folder / "._model.safetensors").write_bytes(b"Finder")
    (folder / "._config.json").write_bytes(b"Finder")
    index = {"metadata": {}, "weight_map": {"a": "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


CHANGES = {
    "a head of its own, though tied": config(tie_word_embeddings=True),
    "the family's defaults": without_keys("rope_parameters", "rms_norm_eps", "tie_word_embeddings"),
    "an older key for the scaling": config(rope_scaling={"rope_type": "linear", "factor": 3.0}),
    "a key for another program": config(unsloth_version="1", **{"transformers.js_config": {}}),
    "a key that nobody knows": config(novel=2),
    "a bias that the config does not ask for": with_tensor("model.layers.0.mlp.up_proj.bias", 96),
    "a tensor that nobody knows": with_tensor("value_head.weight", 1, 64),
    "a marker in the tokenizer's config": marker_in_the_config,
    "a marker in an older file": marker_in_an_older_file,
    "two tokens before a text": framed("{0} {1} $A"),
    "a token after a text": framed("$A {1}"),
    "another tokenizer class": tokenizer_class("GPT2Tokenizer"),
    "leftovers": leftovers,
}
# What the converter's refusal names.
NOT_CONVERTED = {
    "a key that nobody knows": "novel",
    "a bias that the config does not ask for": "up_proj.bias",
    "a tensor that nobody knows": "value_head",
}


def float32(folder, backend):
    options = {"llama_cpp": {"quantization": "f32"}, "auto": {}}.get(backend, {"dtype": "float32"})
    return {"source": str(folder), "backend": backend, "options": options}


def require_refusal(model, causes):
    with pytest.raises(StartupError, match="|".join(causes)), serving(model):
        pass


@pytest.mark.parametrize("seed", range(2 * len(CHANGES)))
def test_ids_and_logprobs_are_those_of_transformers(seed, tmp_path, sentencepiece):
    chance, names = random.Random(seed), [list(CHANGES)[seed % len(CHANGES)]]
    if seed >= len(CHANGES):
        names = list(dict.fromkeys(names + chance.sample(list(CHANGES), 2)))
    family = chance.choice(["llama", "mistral", "qwen2", "qwen3", "smollm3"])
    has_bytes = family.startswith("qwen") or "another tokenizer class" in names or seed % 2
    tokenizer = byte_tokenizer() if has_bytes else sentencepiece
    own = {"vocab_size": 512, "pad_token_id": 0, "tie_word_embeddings": False}
    own |= {"use_sliding_window": False, "layer_types": None} if family == "qwen2" else {}
    folder = save_checkpoint(tmp_path, tokenizer, family, **own)
    for name in names:
        CHANGES[name](folder)
    reference = Reference(folder)
    bare, whole = (reference.tokenizer.encode(TEXT, add_special_tokens=it) for it in (False, True))
    ids = whole[: whole.index(bare[0]) + len(bare)]  # A prompt is continued, so nothing closes it.
    expected = reference.logprobs(ids)[range(len(ids) - 1), ids[1:]]
    causes = [NOT_CONVERTED[name] for name in names if name in NOT_CONVERTED]
    # mlx-lm takes no extra tensor, and has no default for the norms.
    for_mlx = [cause for cause in causes if cause != "novel"]
    for_mlx += ["rms_norm_eps"] * ("the family's defaults" in names)
    for backend in ("auto", "llama_cpp", "torch", "mlx"):
        if refusals := {"llama_cpp": causes, "mlx": for_mlx}.get(backend):
            require_refusal(float32(folder, backend), refusals)
            continue
        with serving(float32(folder, backend)) as client:
            asked = {"echo": True, "logprobs": 0, "max_tokens": 0, "return_token_ids": True}
            choice, used = client.choice(prompt=TEXT, **asked), client.gateway.models[0].backend
        assert choice["prompt_token_ids"] == ids, (names, family, backend)
        found = choice["logprobs"]["token_logprobs"][1:]
        tolerance = 0.1 if backend == "auto" else 0.01  # It converts to f16.
        assert found == pytest.approx(expected, abs=tolerance), (names, family, backend)
        assert backend != "auto" or used == ("torch" if causes else "llama_cpp")


def trained_tokenizer(kind):
    marks = ["[CLS]", "[SEP]", "[UNK]", "[PAD]"]
    if kind == "WordPiece":
        inner = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
        trainer = tokenizers.trainers.WordPieceTrainer(special_tokens=marks, show_progress=False)
        inner.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    else:
        inner = tokenizers.Tokenizer(tokenizers.models.Unigram())
        trainer = tokenizers.trainers.UnigramTrainer(special_tokens=marks, unk_token="[UNK]")
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.train_from_iterator(WORDS, trainer)
    framing = "[CLS] $A [SEP]", None, [("[CLS]", 0), ("[SEP]", 1)]
    inner.post_processor = tokenizers.processors.TemplateProcessing(*framing)
    named = {"cls_token": "[CLS]", "sep_token": "[SEP]", "pad_token": "[PAD]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **named)


def save_body(folder, kind):
    torch.manual_seed(0)
    if kind == "qwen3":  # As Qwen3-Embedding, whose tokenizer ends each text.
        tokenizer, own = byte_tokenizer(), TINY
        tokenizer.pad_token, tokenizer.chat_template = "<s>", None
    else:
        tokenizer = trained_tokenizer(kind)
        own = {key: value for key, value in TINY.items() if key != "num_key_value_heads"}
    family = "qwen3" if kind == "qwen3" else "bert"
    made = transformers.AutoConfig.for_model(family, vocab_size=300, **own)
    transformers.AutoModel.from_config(made).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if kind == "qwen3":
        framed("$A {1}")(folder)


@pytest.mark.parametrize("seed", range(16))
def test_vectors_are_those_of_sentence_transformers(seed, tmp_path):
    chance, kind = random.Random(seed), ["WordPiece", "qwen3", "WordPiece", "Unigram"][seed % 4]
    usual, rare = ["mean", "cls", "lasttoken"], ["max", "weightedmean", "mean_sqrt_len_tokens"]
    pooling = [usual[seed % 3]] if seed < 9 else chance.sample(usual + rare, chance.choice([1, 2]))
    pooling = ["lasttoken"] if kind == "qwen3" and seed < 9 else pooling
    prompt, pools_prompt = chance.choice([None, "query"]), seed < 9 or chance.random() < 0.5
    save_body(tmp_path / "body", kind)
    width = 64 * len(pooling)
    activation = chance.choice([None, torch.nn.Tanh(), torch.nn.GELU(), torch.nn.ReLU()])
    after = [modules.Normalize(), modules.LayerNorm(width), modules.Dropout()]
    after = chance.sample(after, chance.randrange(3))
    if chance.random() < 0.7:
        own = {"bias": chance.random() < 0.5, "use_residual": chance.random() < 0.3}
        after.append(modules.Dense(width, 24, activation_function=activation, **own))
    parts = [
        modules.Transformer(str(tmp_path / "body")),
        modules.Pooling(64, pooling, include_prompt=pools_prompt),
        *after,
    ]
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": prompt}
    model = SentenceTransformer(modules=parts, truncate_dim=chance.choice([None, 16]), **prompts)
    model.save(str(folder := tmp_path / "model"), create_model_card=False)
    shutil.rmtree(tmp_path / "body")
    texts = ["the fox", "over the lazy dog, 12 quick"]
    expected = SentenceTransformer(str(folder)).encode(texts, normalize_embeddings=True)
    causes = ["tokenizer"] * (kind == "Unigram")
    causes += ["pooling"] * (pooling not in [[it] for it in usual] or bool(prompt) > pools_prompt)
    for backend in ("auto", "llama_cpp", "torch"):
        if causes and backend == "llama_cpp":
            require_refusal(float32(folder, backend), causes)
            continue
        with serving(float32(folder, backend)) as client:
            found = [
                it.embedding for it in client.sdk.embeddings.create(model="m", input=texts).data
            ]
            used = client.gateway.models[0].backend
        np.testing.assert_allclose(found, expected, atol=0.02 if backend == "auto" else 0.004)
        assert backend != "auto" or used == ("torch" if causes else "llama_cpp")

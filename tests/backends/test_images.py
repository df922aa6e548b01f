"""Images on the local engines, against transformers."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import peft
import PIL.Image
import PIL.ImageDraw
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from gateway import Image, Pipeline, RequestError, SplitImage, Tile
from gateway.testing import check
from gateway_common.gguf_names import choose_companion
from gateway_llama_cpp.vision import shrunk_to_fit
from tests.support.checkpoints import TINY
from tests.support.pages import examples
from tests.support.seeing import saved, showing
from tests.support.server import BACKENDS, float32, running, user

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """SmolVLM's vocabulary and template on a random body, with up to five tiles for an image."""
    torch.manual_seed(0)
    folder, processor = (
        tmp_path_factory.mktemp("vlm"),
        transformers.AutoProcessor.from_pretrained(SMOLVLM),
    )
    processor.image_processor.size = {"longest_edge": 128}
    processor.image_processor.max_image_size = {"longest_edge": 64}
    processor.image_seq_len = 4
    vision = {"image_size": 64, "patch_size": 16, "hidden_size": 32, "intermediate_size": 48}
    config = transformers.Idefics3Config(
        vision_config=vision | {"num_hidden_layers": 2, "num_attention_heads": 2},
        text_config=TINY | {"model_type": "llama", "vocab_size": 49280, "pad_token_id": 2},
        image_token_id=processor.image_token_id,
        pad_token_id=2,
        tie_word_embeddings=False,
    )
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def gradient(seed):
    """Smooth, so that the engines' ways of resizing it agree."""
    corners = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), np.uint8)
    return PIL.Image.fromarray(corners).resize((128, 128), PIL.Image.Resampling.BILINEAR)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_conversation_with_two_images_gets_transformers_logprobs(tiny, backend):
    def turn(*parts):
        return user(
            [
                {"type": "text", "text": it}
                if isinstance(it, str)
                else {"type": "image", "image": it}
                for it in parts
            ]
        )

    first, second, said = gradient(0), gradient(1), [{"role": "assistant", "content": "Hm."}]
    processor = transformers.AutoProcessor.from_pretrained(tiny)
    theirs = [
        *turn("See", first),
        {"role": "assistant", "content": turn("Hm.")[0]["content"]},
        *turn("And", second, "now?"),
    ]
    inputs = processor.apply_chat_template(
        theirs, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny)
    expected = model.generate(
        **inputs,
        max_new_tokens=6,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
    )

    ours = [*showing("See", saved(first)), *said, *showing("And", saved(second), "now?")]
    with running(
        {"models": {"m": float32(tiny, backend) | {"isolate": backend == "llama_cpp"}}}
    ) as client:
        reply = client.reply(messages=ours, temperature=0, max_tokens=6, logprobs=True)
        again = client.reply(messages=ours, max_tokens=1)["usage"]
        quoted = client.reply(messages=showing("<image>", saved(first)), max_tokens=1)
    length = inputs["input_ids"].shape[1]
    assert (
        reply["usage"]["prompt_tokens"]
        == length
        == again["prompt_tokens_details"]["cached_tokens"] + 1
    )
    [choice] = reply["choices"]
    assert choice["message"]["content"] == processor.decode(expected.sequences[0, length:])
    scores = [float(row.log_softmax(-1).max()) for row in expected.logits]
    # libmtmd has its own resizing, and a table for GELU.
    tolerance = 1e-4 if backend == "torch" else 0.02
    assert [it["logprob"] for it in choice["logprobs"]["content"]] == pytest.approx(
        scores, abs=tolerance
    )
    assert quoted["usage"]["prompt_tokens"] < length


def test_an_image_is_encoded_with_its_requests_adapter_whichever_ran_last(tiny, tmp_path):
    config = peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj", "v_proj"])
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny)
    (model := peft.get_peft_model(model, config)).save_pretrained(tmp_path / "a")
    model.merge_and_unload().save_pretrained(merged := shutil.copytree(tiny, tmp_path / "merged"))
    models = {"plain": float32(tiny, "torch"), "merged": float32(merged, "torch")}
    models["base"] = models["plain"] | {"adapters": {"a": str(tmp_path / "a")}}

    def scores(model, seed):
        asked = {"temperature": 0, "max_tokens": 3, "logprobs": True}
        choice = client.choice(model=model, messages=showing(saved(gradient(seed))), **asked)
        return [it["logprob"] for it in choice["logprobs"]["content"]]

    # The text before the second picture is cached, so no pass of its own precedes the encoder.
    with running({"models": models}) as client:
        for seed in 0, 1:
            for name, reference in ("base", "plain"), ("a", "merged"):
                assert scores(name, seed) == pytest.approx(scores(reference, seed), abs=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_conformance_suite_covers_images(tiny, backend):
    report = check(**float32(tiny, backend, cache_tokens=512))
    assert report, report
    assert [it.outcome for it in report.results if "an image" in it.name] == ["pass"]


def test_a_pipeline_reads_a_file_with_a_ggufs_mmproj_beside_it_or_named(tiny, tmp_path):
    gradient(0).save(tmp_path / "a.png")
    asked = user([Image.from_file(tmp_path / "a.png"), {"type": "text", "text": "Hm?"}])

    def answer(source, **options):
        with Pipeline(source, backend="llama_cpp", options=options) as pipeline:
            return str(pipeline.chat(asked, temperature=0, max_tokens=4))

    expected = answer(tiny, quantization="f32")
    cache = Path(os.environ["XDG_CACHE_HOME"]) / "gateway" / "gguf-v1"
    mmproj = max(cache.glob(f"mmproj-{tiny.name}-*-f32.gguf"), key=os.path.getmtime)
    (model := tmp_path / "tiny-F32.gguf").symlink_to(mmproj.with_name(mmproj.name[7:]))
    with pytest.raises(RequestError, match="cannot see"):
        answer(model)
    assert answer(model, mmproj=str(mmproj)) == expected
    (tmp_path / "mmproj-F16.gguf").symlink_to(mmproj)
    assert answer(model) == expected


@pytest.mark.parametrize(
    ("others", "found"),
    [
        (
            ["mmproj-eye-2B-Q8_0.gguf", "mmproj-eye-2B-f16.gguf", "b-Q8_0.gguf"],
            "mmproj-eye-2B-f16.gguf",
        ),
        (["eye-2B-Q8_0.gguf", "mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        (["mmproj-model-f16-2B.gguf", "lora.gguf"], "mmproj-model-f16-2B.gguf"),
        (["eye-2B.mmproj-Q8_0.gguf"], "eye-2B.mmproj-Q8_0.gguf"),
        (["eye-7B-Q4_K_M.gguf", "mmproj-F16.gguf"], None),
        (["mmproj-eye-7B-f16.gguf"], None),
    ],
)
def test_an_mmproj_is_taken_only_if_it_can_be_for_no_other_model(others, found):
    assert choose_companion("eye-2B-Q4_K_M.gguf", ["eye-2B-Q4_K_M.gguf", *others]) == found


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_docs_read_a_picture_into_a_schema(backend, tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "smolvlm").mkdir()
    for file in Path(snapshot_download(SMOLVLM, ignore_patterns=["*/*"])).iterdir():
        (folder / file.name).symlink_to(file)
    config = json.loads((path := folder / "preprocessor_config.json").read_text())
    path.unlink()
    path.write_text(json.dumps(config | {"size": {"longest_edge": 512}}))  # Not 17 tiles.
    picture = PIL.Image.new("RGB", (300, 300), "white")
    PIL.ImageDraw.Draw(picture).ellipse((50, 50, 250, 250), "red")
    picture.save(tmp_path / "shape.png")
    monkeypatch.chdir(tmp_path)
    with running({"models": {"m": {"source": str(folder), "backend": backend}}}) as client:
        exec(examples("docs/images.md", "python")[0], {"client": client.sdk, "__name__": "example"})
    assert capsys.readouterr().out == "colour='red' shape='circle'\n"


def test_an_image_whose_rows_attend_both_ways_is_shrunk_until_they_fit_a_pass():
    def split(pixels):  # As Gemma 4 does.
        rows = min(pixels.shape[0] // 48 * (pixels.shape[1] // 48), 1120)
        return SplitImage([[1], Tile(rows, is_bidirectional=True)], None)

    for size, least in ((480, 100), (1000, 200), (4000, 200)):
        found = shrunk_to_fit(split, np.zeros((size, size, 3), np.uint8), 256)
        assert least <= found.parts[1].length <= 256

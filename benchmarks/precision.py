"""The mean KL divergence from transformers in float32, with the CPU kernels and without."""

import argparse
import inspect
import textwrap
from pydoc_data.topics import topics

import numpy as np
import torch

from gateway import Feed
from gateway.testing.serving import make_gateway
from tests.support.gguf_files import convert
from tests.support.reference import Reference

SHORT, CHUNK = 384, 64


def sample(tokenizer, count):
    """Prose, then code, then prose again."""
    prose = tokenizer.encode(" ".join((topics["types"] + topics["specialnames"]).split())[:40000])
    code = tokenizer.encode(inspect.getsource(textwrap.TextWrapper)[2000:])
    return (prose[: SHORT // 2] + code[:1000] + prose[SHORT // 2 :])[:count]


def divergences(model, ids, expected):
    found = []
    with make_gateway({"models": {"m": model}}, {}).models[0].plan.open() as (_, runner):
        for start in range(0, len(ids), CHUNK):
            own = ids[start : start + CHUNK]
            rows = runner.forward([Feed(0, start, own, len(own))])
            logprobs = torch.tensor(np.stack([row.values for row in rows])).log_softmax(-1)
            right = torch.tensor(expected[start : start + CHUNK])
            found += (right.exp() * (right - logprobs)).sum(-1).tolist()
    return np.array(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantizations", nargs="+", default=["q8_0", "q4"])
    parser.add_argument("--tokens", type=int, default=3000)
    parser.add_argument("--torch", action="store_true", help="add torch in q8_0")
    flags = parser.parse_args()
    reference = Reference(flags.source)
    expected = reference.logprobs(ids := sample(reference.tokenizer, flags.tokens))
    del reference
    models = {}
    for name in flags.quantizations:
        source = str(convert(flags.source, quantization=name))
        models[f"{name}, llama.cpp's own"] = {"source": source, "options": {"cpu_kernels": False}}
        models[f"{name}, the kernels"] = {"source": source}
    if flags.torch:
        options = {"quantization": "q8_0"}
        models["q8_0 on torch"] = {"source": flags.source, "backend": "torch", "options": options}
    for name, model in models.items():
        found = divergences(model, ids, expected)
        print(
            f"{name}: {found[:SHORT].mean():.5f} over {SHORT} tokens, {found.mean():.5f} over "
            f"{len(ids)}, and {found[0]:.5f} at the first",
            flush=True,
        )


if __name__ == "__main__":
    main()

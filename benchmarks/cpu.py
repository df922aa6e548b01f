"""A new prompt, and streams, beside llama-server on the same GGUF file, over HTTP."""

import argparse
import base64
import json
import shlex
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

import httpx
import numpy as np
import transformers

from benchmarks.agents.__main__ import hybrid
from benchmarks.peers.contestants import start_llama_server
from benchmarks.racing import stream_all
from gateway_llama_cpp.convert.weights import quantize
from tests.support.checkpoints import save_checkpoint
from tests.support.gguf_files import convert, with_experts
from tests.support.process import gateway_process
from tests.support.reference import SMOL

OURS, DEFAULTS = "the gateway", "llama-server"
MANUAL = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid"}
CAPITALS |= {"Germany": "Berlin", "Egypt": "Cairo", "Russia": "Moscow", "Greece": "Athens"}
REPLY_TOKENS = 48
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": REPLY_TOKENS}


def check(flags, is_right, answer):
    if not (is_right or flags.random):
        print(f"  A WRONG ANSWER: {answer!r}", flush=True)
        flags.has_failed = True


def prompt(flags, url, number):
    """Python's manual, with a code near its start that the reply must give."""
    encode, code = flags.tokenizer.encode, str(7391 + 517 * number)
    first = encode(f"Note {number}. Remember this: the access code is {code}.\n\n")
    last = encode("\n\nQuestion: What is the access code?\nAnswer: The access code is")
    text = encode(MANUAL[20_000 * number :][: 8 * flags.tokens])
    ids = first + text[: flags.tokens - len(first) - len(last)] + last
    began = time.perf_counter()
    [answer] = stream_all(url, [GREEDY | {"prompt": ids}])
    decoding = time.perf_counter() - began - answer.first_token
    check(flags, code in answer.text and answer.tokens == REPLY_TOKENS, answer.text)
    return {
        f"a new prompt of {len(ids)}": len(ids) / answer.first_token,
        "one stream after it": (answer.tokens - 1) / decoding,
    }


def streams(flags, url, number):
    """Each is a short prompt that the server has not seen. The times include its prefill."""
    speeds = {}
    for name, count in ("one short stream", 1), ("eight streams", 8):
        asked = list(CAPITALS.items())[:count]
        texts = (f"Fact {10 * number + count}: The capital city of {it} is" for it, _ in asked)
        began = time.perf_counter()
        answers = stream_all(url, [GREEDY | {"prompt": each} for each in texts])
        speeds[name] = sum(each.tokens for each in answers) / (time.perf_counter() - began)
        for (_, city), answer in zip(asked, answers, strict=True):
            check(flags, city in answer.text and answer.tokens == REPLY_TOKENS, answer.text)
    return speeds


def passages(flags, url, number):
    texts = [MANUAL[600 * at + 50 * number :][:500] for at in range(256)]
    began = time.perf_counter()
    body = {"input": texts, "encoding_format": "base64"}
    reply = httpx.post(f"{url}/v1/embeddings", json=body, timeout=600).raise_for_status().json()
    seconds = time.perf_counter() - began
    rows = np.array(
        [np.frombuffer(base64.b64decode(it["embedding"]), "f4") for it in reply["data"]]
    )
    cosine = (rows * flags.vectors.setdefault(number, rows)).sum(1).min()
    check(flags, cosine > 0.99, f"a cosine of {cosine} with the first server's")
    return {"256 passages": reply["usage"]["prompt_tokens"] / seconds}


def mixture(folder):
    """Sixteen layers of 32 experts, with 2 for each token."""
    if not (path := Path(folder) / "mixture-q4.gguf").exists():
        sizes = {"hidden_size": 1024, "intermediate_size": 768, "num_hidden_layers": 16}
        sizes |= {"num_attention_heads": 8, "max_position_embeddings": 8192}
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        saved = save_checkpoint(path.with_suffix(""), tokenizer, initializer_range=0.02, **sizes)
        whole = with_experts(convert(saved, quantization="f16"), path.with_suffix(".f16"), 32)
        quantize(whole, path, "q4")
        whole.unlink()
    return path


RANDOM_MODELS = {"hybrid": hybrid, "mixture": mixture}
WORKLOADS = {each.__name__: each for each in (prompt, streams, passages)}
# Each workload is also run with these flags, and llama-server's best result counts.
TUNINGS = {
    "prompt": ["-np 1 --no-repack", "-np 1 -fa off"],
    "streams": ["-np 8", "-np 8 --no-repack"],
    "passages": ["-np 16 -ub 2048 -b 2048 -c 8192"],
}


def start(stack, flags, name, workload):
    if name != OURS:
        options = ["--embeddings"] if workload == "passages" else []
        options += ["-c", flags.tokens + 1024] if flags.tokens > 8000 else []
        options += shlex.split(name.removeprefix(DEFAULTS))
        return start_llama_server(stack, flags.llama_server, flags.gguf, options, tuned=False).url
    if not flags.torch:
        return stack.enter_context(gateway_process(flags.gguf)).url
    options = json.dumps({"quantization": "q8_0"})
    settings = ["--backend", "torch", "--set", f"model.options={options}"]
    return stack.enter_context(gateway_process(flags.source, *settings)).url


def measure(flags, workload):
    """One server runs at a time, and they take turns."""
    tunings = TUNINGS[workload] if flags.tunings is None else flags.tunings
    names = [OURS, DEFAULTS, *(f"{DEFAULTS} {each}" for each in tunings)]
    speeds = defaultdict(lambda: defaultdict(list))
    for number in range(flags.rounds):
        for name in names[:: -1 if number % 2 else 1]:
            with ExitStack() as stack:
                found = WORKLOADS[workload](flags, start(stack, flags, name, workload), number)
            print(f"  {name}: {', '.join(f'{it:.1f}' for it in found.values())}", flush=True)
            for row, speed in found.items():
                speeds[row][name].append(speed)
    for row, by_name in speeds.items():
        ours = by_name.pop(OURS)
        ratios = {name: statistics.median(np.divide(ours, it)) for name, it in by_name.items()}
        best = min(ratios, key=ratios.get)
        print(
            f"{row}: {statistics.median(ours):.1f} tokens/s, "
            f"{ratios[DEFAULTS]:.2f} x the defaults, {ratios[best]:.2f} x the best ({best})",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "source",
        nargs="?",
        default="HuggingFaceTB/SmolLM2-1.7B-Instruct",
        help=f"a checkpoint, or a random one: {' or '.join(RANDOM_MODELS)}",
    )
    parser.add_argument("--llama-server", metavar="PATH", required=True)
    parser.add_argument("--quantization", choices=["f16", "q8_0", "q4"])
    parser.add_argument("--tokens", type=int, default=3000, help="of the new prompt")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=["prompt", "streams"])
    parser.add_argument("--tunings", nargs="*", metavar="FLAGS", help="for llama-server")
    parser.add_argument("--torch", action="store_true", help="run the gateway on torch, in q8_0")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--folder", help="to keep the random models in")
    flags = parser.parse_args()
    flags.random, flags.has_failed, flags.vectors = RANDOM_MODELS.get(flags.source), False, {}
    flags.tokenizer = transformers.AutoTokenizer.from_pretrained(
        SMOL if flags.random else flags.source
    )
    with tempfile.TemporaryDirectory() as folder:
        if flags.random:
            flags.gguf = flags.random(flags.folder or folder)
        else:
            flags.gguf = convert(flags.source, quantization=flags.quantization)
        for workload in flags.only:
            measure(flags, workload)
    raise SystemExit(flags.has_failed)


if __name__ == "__main__":
    main()

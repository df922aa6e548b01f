"""The first token after a new image: python -m benchmarks.images LLAMA_SERVER [SOURCE]"""

import argparse
import statistics
from contextlib import ExitStack

import PIL.Image
import PIL.ImageDraw

from benchmarks.peers.contestants import start_llama_server
from benchmarks.racing import stream_all
from gateway import ModelSettings
from gateway_llama_cpp.convert.store import mmproj_of
from gateway_llama_cpp.options import Options
from gateway_llama_cpp.source import find_gguf
from tests.support.process import gateway_process
from tests.support.seeing import saved, showing

COLOURS = ["red", "green", "blue", "orange", "purple", "black", "pink"]


def drawing(number):
    picture = PIL.Image.new("RGB", (640, 480), "white")
    draw = PIL.ImageDraw.Draw(picture)
    shape = draw.ellipse if number % 2 else draw.rectangle
    shape((100 + number, 80, 420, 400), COLOURS[number % len(COLOURS)])
    return saved(picture)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server")
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--quantization", default="f16")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    gguf = find_gguf(ModelSettings(source=flags.source), Options(quantization=flags.quantization))
    options = ["-np", "1", "--mmproj", mmproj_of(gguf)]
    if flags.quantization == "f32":  # As the gateway runs such a file.
        options += ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    with ExitStack() as stack:
        theirs = start_llama_server(stack, flags.llama_server, gguf, options)
        ours = stack.enter_context(gateway_process(str(gguf)))
        pairs = []
        for number in range(flags.rounds + 1):
            request = {"messages": showing(drawing(number), "Describe this."), "max_tokens": 24}
            pairs.append(
                [stream_all(it.url, [request | {"temperature": 0}])[0] for it in (ours, theirs)]
            )
    ratios = [mine.first_token / other.first_token for mine, other in pairs[1:]]
    seconds = statistics.median(mine.first_token for mine, _ in pairs[1:])
    print(
        f"{seconds:.2f} s, {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        f" x llama-server's; {sum(a.text == b.text for a, b in pairs)} of {len(pairs)} texts equal"
    )


if __name__ == "__main__":
    main()

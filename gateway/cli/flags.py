"""The flags that several commands share, and the gateway that they configure."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

from gateway.core import Core
from gateway.settings.schema import DEFAULT_SOURCE
from gateway.settings.sources import Sources

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

CONFIG_FLAGS = argparse.ArgumentParser(add_help=False)
CONFIG_FLAGS.add_argument("--config", metavar="FILE", help="a YAML file of settings")

MODEL_FLAGS = argparse.ArgumentParser(add_help=False, parents=[CONFIG_FLAGS])
MODEL_FLAGS.add_argument(
    "source",
    nargs="?",
    metavar="SOURCE",
    help=f"a hub id, a folder, a .gguf file, hub-id:file.gguf or a URL (default: {DEFAULT_SOURCE})",
)
MODEL_FLAGS.add_argument(
    "--quantization", metavar="TYPE", help="for a conversion to GGUF: f32, f16, q8_0 or q4"
)
MODEL_FLAGS.add_argument(
    "--backend", metavar="NAME", help="the engine to run it on (default: auto)"
)


@contextmanager
def configured(flags: argparse.Namespace) -> Iterator[Core]:
    sources = Sources(vars(flags))
    with sources.locating_errors():
        yield Core(sources.settings())

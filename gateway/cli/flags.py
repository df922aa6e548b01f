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
    help="a hub id, a name from `gateway models`, a folder, a .gguf file, a URL or a YAML file "
    f"(default: {DEFAULT_SOURCE})",
)
MODEL_FLAGS.add_argument(
    "--quantization", metavar="TYPE", help="for a checkpoint: f32, f16, q8_0 or q4"
)
MODEL_FLAGS.add_argument(
    "--backend", metavar="NAME", help="the engine to run it on (default: auto)"
)
MODEL_FLAGS.add_argument("--context", metavar="TOKENS", help="the longest prompt and reply")
MODEL_FLAGS.add_argument("--threads", metavar="N", help="for a local engine (default: all cores)")
MODEL_FLAGS.add_argument(
    "--set",
    action="append",
    default=[],
    metavar="KEY=VALUE",
    help="any setting, as in limits.n=4; `model.` stands for the first model",
)

RUNNING_FLAGS = argparse.ArgumentParser(add_help=False, parents=[MODEL_FLAGS])
RUNNING_FLAGS.add_argument(
    "--draft", metavar="SOURCE", help="a small model with the same vocabulary, to speed it up"
)
RUNNING_FLAGS.add_argument("--log-level", choices=["debug", "info", "warning", "error"])

SERVING_FLAGS = argparse.ArgumentParser(add_help=False, parents=[RUNNING_FLAGS])
SERVING_FLAGS.add_argument(
    "--all", action="store_true", help="offer every model on this machine, and load on demand"
)
SERVING_FLAGS.add_argument("--name", help="what clients call the model (default: its source)")
SERVING_FLAGS.add_argument("--api-key", action="append", metavar="KEY", help="ask clients for this")
SERVING_FLAGS.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
SERVING_FLAGS.add_argument("--port", help="the port to listen on (default: 8000)")
SERVING_FLAGS.add_argument(
    "--ray",
    metavar="CLUSTER",
    help="run the models on Ray Serve: local, auto, or a cluster's address",
)


@contextmanager
def configured(flags: argparse.Namespace, *, will_listen: bool = False) -> Iterator[Core]:
    sources = Sources(vars(flags))
    with sources.locating_errors():
        settings = sources.settings()
        if will_listen:
            sources.require_intended_keys(settings)
        yield Core(settings)

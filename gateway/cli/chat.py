"""`gateway chat`"""

import re
import select
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any

from gateway.api.openai.chat import ChatRequest
from gateway.cli.flags import RUNNING_FLAGS, Commands, configured
from gateway.errors import GatewayError, StartupError
from gateway.events import Delta, Progress
from gateway.pipeline.loop_thread import LoopThread
from gateway.pipeline.pipeline import read_generation
from gateway.workers.isolated import isolate_models

FIELDS = {"temperature": float, "top_p": float, "seed": int, "max_tokens": int}
GREETING = "This is {}. Ctrl-C stops a reply, /clear starts again, and Ctrl-D leaves."
PASTE_SECONDS = 0.02
# A model must not be able to drive the terminal.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
QUIET_MILLISECONDS = 500
CLEAR_LINE = "\r\x1b[K"
DIM = "\x1b[2m{}\x1b[0m"

Messages = list[dict[str, Any]]


def add_parser(commands: Commands) -> ArgumentParser:
    parser = commands.add_parser(
        "chat",
        parents=[RUNNING_FLAGS],
        help="talk to a model, or to a server's URL",
        epilog="With a pipe as its input, it answers once and prints only the reply.",
    )
    parser.add_argument("--system", metavar="TEXT", help="instructions for the model")
    for name, kind in FIELDS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N")
    parser.add_argument("--model", metavar="NAME", help="which of a server's or a file's models")
    parser.add_argument("--api-key", dest="upstream_key", metavar="KEY", help="for a URL")
    parser.set_defaults(is_quiet=True)
    return parser


def run(flags: Namespace) -> int:
    if "://" in (flags.source or ""):
        flags.upstream_model, flags.model = flags.model, None
    given = {name: getattr(flags, name) for name in FIELDS} | {"model": flags.model, "n": 1}
    opening: Messages = [{"role": "system", "content": flags.system}] if flags.system else []
    with configured(flags) as gateway:
        isolate_models(gateway)
        aliases = [alias for each in gateway.models for alias in each.settings.aliases]
        if flags.model and flags.model not in (*gateway.registry.names(None), *aliases, "default"):
            raise StartupError(
                f"--model: the settings have no '{flags.model}'. To run a model from the hub, "
                "give it without a flag."
            )
        try:
            model = gateway.registry.find(flags.model or "default", None)
            read_generation(gateway, ChatRequest, given | {"messages": [*opening, _user("")]})
            with closing(LoopThread(gateway, model)) as host:

                def ask(messages: Messages) -> Iterable[Delta]:
                    body = given | {"messages": messages, "stream": True}
                    return host.deltas(read_generation(gateway, ChatRequest, body), _show_progress)

                if sys.stdin.isatty():
                    print(GREETING.format(flags.model or model.name), file=sys.stderr)
                    _converse(ask, opening)
                else:
                    _print_reply(ask([*opening, _user(_piped_text())]), [])
        except GatewayError as error:
            raise StartupError(str(error)) from None
    return 0


def _converse(ask: Callable[[Messages], Iterable[Delta]], opening: Messages) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (It gives `input` editing, and earlier lines.)

    messages, said = opening, list[str]()
    while True:
        text = ""
        said.clear()
        try:
            if (text := _read_message()).strip() == "/bye":
                return None
            if text.strip() == "/clear":
                messages = opening
            elif text.strip():
                _print_reply(ask([*messages, _user(text)]), said)
        except EOFError:
            return print()
        except KeyboardInterrupt:
            print()
        except (GatewayError, UnicodeError) as error:
            print(f"gateway: {CONTROL.sub('', str(error))}", file=sys.stderr)
        if said:
            messages = [*messages, _user(text), {"role": "assistant", "content": "".join(said)}]


def _read_message() -> str:
    """Lines that arrive together were pasted, and are one message."""
    lines = [input(">>> ")]
    while select.select([sys.stdin], [], [], PASTE_SECONDS)[0]:
        lines.append(input("... "))
    return "\n".join(lines)


def _show_progress(progress: Progress) -> None:
    if sys.stderr.isatty() and progress.time_ms >= QUIET_MILLISECONDS:
        line = f"Reading the prompt: {progress.processed} of {progress.total} tokens"
        is_done = progress.processed == progress.total
        print(CLEAR_LINE if is_done else CLEAR_LINE + line, end="", file=sys.stderr, flush=True)


def _print_reply(deltas: Iterable[Delta], said: list[str]) -> None:
    """`said` gets what has been printed, even if the reply is interrupted."""
    is_terminal, is_thinking = sys.stdout.isatty(), False
    for delta in deltas:
        if is_terminal and delta.reasoning:
            print(DIM.format(CONTROL.sub("", delta.reasoning)), end="", flush=True)
            is_thinking = True
        if delta.text:
            said.append(delta.text)
            text = CONTROL.sub("", delta.text) if is_terminal else delta.text
            print("\n" * is_thinking + text, end="", flush=True)
            is_thinking = False
    print()


def _piped_text() -> str:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").strip()
    except UnicodeError:
        raise StartupError("the input is not UTF-8.") from None
    if not text:
        raise StartupError("the input is empty.")
    return text


def _user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}

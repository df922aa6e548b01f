"""`gateway chat`"""

import re
import select
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from contextlib import closing, suppress

from gateway.cli.conversation import FIELDS, Conversation
from gateway.cli.flags import RUNNING_FLAGS, Commands
from gateway.errors import GatewayError, StartupError, nearest
from gateway.events import Delta, Progress

GREETING = "This is {}. /help lists the commands, and Ctrl-D leaves."
HELP = """/model         name this model, and the others
/model NAME    go on with another model
/system        show the system prompt
/system TEXT   set it, or remove it with -
/clear         start again
/bye           leave, as Ctrl-D does
Ctrl-C stops a reply. To begin a message with a slash, type two."""
# A path such as /etc/hosts is no command.
COMMAND = re.compile(r"/([^\s/]*)(?:\s+(.*))?", re.DOTALL)
PASTE_SECONDS = 0.02
# A model must not be able to drive the terminal.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
QUIET_MILLISECONDS = 500
CLEAR_LINE = "\r\x1b[K"
DIM = "\x1b[2m{}\x1b[0m"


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
    with closing(Conversation(flags)) as conversation:
        if sys.stdin.isatty():
            conversation.name_the_servers_model()
            print(GREETING.format(conversation.name), file=sys.stderr)
            _converse(conversation)
            return 0
        try:
            _print_reply(conversation.ask(_piped_text(), _show_progress), [])
        except GatewayError as error:
            raise StartupError(str(error)) from None
    return 0


def _converse(conversation: Conversation) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (It gives `input` editing, and earlier lines.)

    while True:
        text, said = "", list[str]()
        try:
            text = _read_message()
            if command := COMMAND.fullmatch(text.strip()):
                if command[1] in ("bye", "exit", "quit"):
                    return None
                _say(_obey(conversation, command[1], command[2] or ""))
            elif text.strip():
                text = text[1:] if text.startswith("//") else text
                _print_reply(conversation.ask(text, _show_progress), said)
        except EOFError:
            return print()
        except KeyboardInterrupt:
            print()
        except (GatewayError, StartupError, UnicodeError) as error:
            _say(f"gateway: {error}")
        if said:
            conversation.add(text, "".join(said))


def _obey(conversation: Conversation, command: str, argument: str) -> str:
    match command, argument:
        case "help" | "?", _:
            return HELP
        case "clear", _:
            conversation.turns.clear()
            return "The conversation starts again."
        case "model", "":
            others = "".join(f"\n  {name}" for name in conversation.other_models())
            return f"This is {conversation.name}." + (others and f" The others are:{others}")
        case "model", name:
            conversation.switch(name)
            return f"This is {conversation.name}."
        case "system", "":
            return conversation.system or "You have set no system prompt."
        case "system", text:
            conversation.system = None if text == "-" else text
            return (
                "The system prompt is set." if conversation.system else "The system prompt is gone."
            )
    match = nearest(command, ("help", "clear", "model", "system", "bye"))
    hint = f"Did you mean /{match}?" if match else "/help lists them."
    return f"There is no command /{command}, so nothing was sent. {hint}"


def _say(text: str) -> None:
    print(CONTROL.sub("", text), file=sys.stderr)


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

"""`gateway connect`"""

import os
import sys
from argparse import ArgumentParser, Namespace
from urllib.parse import quote

from gateway.cli.agents import AGENTS, ANTHROPICS_KEY, Target
from gateway.cli.flags import Commands
from gateway.cli.remote import KEY_ADVICE, USUAL_URL, api_key, connected, read, root_of
from gateway.errors import StartupError

LOADING_SECONDS = 600


def add_parser(commands: Commands) -> ArgumentParser:
    parser = commands.add_parser(
        "connect",
        help="set up a coding agent for a running gateway",
        epilog=KEY_ADVICE,
    )
    parser.add_argument("agent", choices=AGENTS)
    parser.add_argument("--url", default=USUAL_URL, help="(default: %(default)s)")
    parser.add_argument("--model", default="default", metavar="NAME", help="(default: the first)")
    parser.add_argument("--context", type=int, metavar="TOKENS", help="if the gateway cannot say")
    parser.add_argument("--run", nargs="...", help="start it, with the arguments that follow")
    return parser


def run(flags: Namespace) -> int:
    setup = AGENTS[flags.agent](target := _ask(flags))
    if target.context < setup.smallest_context:
        print(
            f"gateway: {target.model} has a context of {target.context} tokens, and {flags.agent} "
            f"needs about {setup.smallest_context}. Serve it with a larger --context.",
            file=sys.stderr,
        )
    if flags.run is None:
        print(setup.text)
        return 0
    inherited = {name: value for name, value in os.environ.items() if name != ANTHROPICS_KEY}
    variables = inherited | setup.variables | {setup.key_variable: api_key()}
    try:
        os.execvpe(flags.agent, [flags.agent, *setup.arguments, *flags.run], variables)
    except OSError as error:
        raise StartupError(f"cannot start {flags.agent}: {error.strerror}.") from None


def _ask(flags: Namespace) -> Target:
    path, needed = f"/v1/models/{quote(flags.model)}", ("id", "max_model_len")
    with connected(flags.url, LOADING_SECONDS) as http:
        if not (model := read(http.get(path), *needed))["max_model_len"] and not flags.context:
            http.post("/tokenize", json={"model": flags.model, "prompt": ""})  # That loads it.
            model = read(http.get(path), *needed)
    if not (context := flags.context or model["max_model_len"]):
        raise StartupError(f"the gateway does not know {model['id']}'s context. Give --context.")
    return Target(root_of(flags.url), model["id"], context, bool(model.get("sees_images")))

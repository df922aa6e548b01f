"""`gateway connect`"""

import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from gateway.cli.agents import AGENTS, KEY_VARIABLE, Target
from gateway.cli.flags import Commands
from gateway.errors import StartupError

if TYPE_CHECKING:
    import httpx

LOADING_SECONDS = 600


def add_parser(commands: Commands) -> ArgumentParser:
    parser = commands.add_parser(
        "connect",
        help="set up a coding agent for a running gateway",
        epilog=f"If the gateway needs a key, put it in the variable {KEY_VARIABLE}.",
    )
    parser.add_argument("agent", choices=AGENTS)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="(default: %(default)s)")
    parser.add_argument("--model", default="default", metavar="NAME", help="(default: the first)")
    parser.add_argument("--context", type=int, metavar="TOKENS", help="if the gateway cannot say")
    parser.add_argument("--run", nargs="...", help="start it, with the arguments that follow")
    return parser


def run(flags: Namespace) -> int:
    key = os.environ.get(KEY_VARIABLE, "").strip() or "unused"
    setup = AGENTS[flags.agent](target := _ask(flags, key))
    if target.context < setup.smallest_context:
        print(
            f"gateway: {target.model} has a context of {target.context} tokens, and {flags.agent} "
            f"needs about {setup.smallest_context}. Serve it with a larger --context.",
            file=sys.stderr,
        )
    if flags.run is None:
        print(setup.text)
        return 0
    # Claude Code would send the user's own key for Anthropic along.
    inherited = {name: value for name, value in os.environ.items() if name != "ANTHROPIC_API_KEY"}
    variables = inherited | setup.variables | {setup.key_variable: key}
    try:
        os.execvpe(flags.agent, [flags.agent, *setup.arguments, *flags.run], variables)
    except OSError as error:
        raise StartupError(f"cannot start {flags.agent}: {error.strerror}.") from None


def _ask(flags: Namespace, key: str) -> Target:
    import httpx

    url, path = flags.url.rstrip("/").removesuffix("/v1"), f"/v1/models/{quote(flags.model)}"
    try:
        headers = {"authorization": f"Bearer {key}"}
        with httpx.Client(base_url=url, headers=headers, timeout=LOADING_SECONDS) as http:
            if not (model := _read(http.get(path)))["max_model_len"] and not flags.context:
                http.post("/tokenize", json={"model": flags.model, "prompt": ""})  # That loads it.
                model = _read(http.get(path))
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise StartupError(f"no gateway answers at {url}: {error}") from None
    if not (context := flags.context or model["max_model_len"]):
        raise StartupError(f"the gateway does not know {model['id']}'s context. Give --context.")
    return Target(url, model["id"], context, bool(model.get("sees_images")))


def _read(response: "httpx.Response") -> dict[str, Any]:
    if response.status_code == 401:
        raise StartupError(f"the gateway needs a valid key in the variable {KEY_VARIABLE}.")
    with suppress(ValueError):
        match response.json():
            case {"id": str(), "max_model_len": int() | None} as model:
                return dict(model)
            case {"error": {"message": str(message)}}:
                raise StartupError(message)
    raise StartupError(
        f"{response.url} answered {response.status_code}, and not as a gateway does."
    )

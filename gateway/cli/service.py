"""`gateway service`"""

import os
import plistlib
import re
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path

from gateway.cli.flags import SERVING_FLAGS, Commands, configured
from gateway.errors import StartupError
from gateway.settings.sources import CLIENTS_KEY, Sources

# A service starts with none of the shell's variables. Without its keys, it would be open.
CARRIED = re.compile(
    r"(GATEWAY_|HF_|OTEL_).*|XDG_(CACHE|STATE)_HOME|OLLAMA_MODELS|CUDA_VISIBLE_DEVICES"
    r"|(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)"
)
# Beyond the drain, for saving prompts and unloading.
EXIT_SECONDS = 25
LABEL = "local.gateway"
UNIT = """[Unit]
Description=Pluggable Gateway

[Service]
WorkingDirectory={folder}
{environment}ExecStart={command}
ExecReload=/bin/kill -HUP $MAINPID
Restart=on-failure
RestartSec=10
# Only the server gets SIGTERM, so that its helpers last while it drains.
KillMode=mixed
TimeoutStopSec={seconds}

[Install]
WantedBy=default.target
"""
SYSTEMD_STEPS = """To start it now and at each login, and to follow its log:

  mkdir -p ~/.config/systemd/user
  (umask 077; {command} > ~/.config/systemd/user/gateway.service)
  systemctl --user daemon-reload
  systemctl --user enable --now gateway
  journalctl --user --unit gateway --follow

To keep it running while you are logged out, run `loginctl enable-linger`."""
LAUNCHD_STEPS = f"""To start it now and at each login, and to follow its log:

  mkdir -p ~/Library/LaunchAgents
  (umask 077; {{command}} > ~/Library/LaunchAgents/{LABEL}.plist)
  launchctl bootstrap gui/$(id -u) ~/Library/LaunchAgents/{LABEL}.plist
  tail -f ~/Library/Logs/gateway.log"""


def add_parser(commands: Commands) -> ArgumentParser:
    parser = commands.add_parser(
        "service",
        parents=[SERVING_FLAGS],
        help="print a systemd unit or a launchd file that runs `serve` with these arguments",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--launchd",
        action="store_true",
        default=sys.platform == "darwin",
        help="print macOS's form (default: on macOS)",
    )
    parser.set_defaults(is_quiet=True)
    return parser


def run(flags: Namespace) -> int:
    with configured(flags, will_listen=True) as gateway:
        seconds = round(gateway.settings.server.drain_seconds) + EXIT_SECONDS
    referenced = Sources(vars(flags)).referenced
    variables = {
        name: value
        for name, value in sorted(os.environ.items())
        if name in referenced or (CARRIED.fullmatch(name) and name != CLIENTS_KEY)
    }
    # -P keeps a folder named `gateway` in the working directory from being imported.
    program = [sys.executable, "-P", "-m", "gateway"]
    command = [*program, "serve", *(it for it in flags.arguments if it != "--launchd")]
    write, steps = (_plist, LAUNCHD_STEPS) if flags.launchd else (_unit, SYSTEMD_STEPS)
    print(write(command, variables, seconds), end="", flush=True)
    again = shlex.join([*program, "service", *flags.arguments])
    print("\n" + steps.format(command=again), file=sys.stderr)
    return 0


def _unit(command: list[str], variables: Mapping[str, str], seconds: int) -> str:
    if re.search(r"[\x00-\x1f]|[\s\\]$", folder := str(Path.cwd())):
        raise StartupError("systemd cannot spell this folder's name. Run this in another.")
    return UNIT.format(
        folder=folder.replace("%", "%%"),
        environment="".join(
            f"Environment={_quoted(f'{name}={it}')}\n" for name, it in variables.items()
        ),
        command=" ".join(_quoted(each).replace("$", "$$") for each in command),
        seconds=seconds,
    )


def _quoted(text: str) -> str:
    if re.fullmatch(r"[\w./:=@,+-]+", text, re.ASCII):
        return text
    escaped = re.sub(r'[\x00-\x1f"\\]', lambda found: f"\\x{ord(found[0]):02x}", text)
    return '"{}"'.format(escaped.replace("%", "%%"))


def _plist(command: list[str], variables: Mapping[str, str], seconds: int) -> str:
    job = {
        "Label": LABEL,
        "ProgramArguments": command,
        "WorkingDirectory": str(Path.cwd()),
        "EnvironmentVariables": variables,
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "ExitTimeOut": seconds,
        "ProcessType": "Interactive",  # Or macOS would throttle it.
        "StandardErrorPath": str(Path.home() / "Library/Logs/gateway.log"),
    }
    try:
        return plistlib.dumps(job, sort_keys=False).decode()
    except ValueError as error:
        raise StartupError(f"a launchd file cannot hold these arguments: {error}") from None

"""`gateway ps`"""

from argparse import ArgumentParser, Namespace
from typing import Any

from gateway.cli.flags import Commands
from gateway.cli.remote import KEY_ADVICE, USUAL_URL, connected, print_table, read
from gateway.errors import spell_size

WAITING_SECONDS = 10
MODELS = ("MODEL", "STATE", "WEIGHTS", "KV CACHE", "SAVED", "ON DISK", "CONTEXT", "HIT RATE")
REQUESTS = ("REQUEST", "MODEL", "KEY", "SECONDS", "PROMPT", "TOKENS")


def add_parser(commands: Commands) -> ArgumentParser:
    parser = commands.add_parser(
        "ps", help="show a running gateway's models and requests", epilog=KEY_ADVICE
    )
    parser.add_argument(
        "url", nargs="?", default=USUAL_URL, metavar="URL", help="(default: %(default)s)"
    )
    return parser


def run(flags: Namespace) -> int:
    with connected(flags.url, WAITING_SECONDS) as http:
        models = read(http.get("/admin/models"), "data")["data"]
    print_table([MODELS, *map(_row, models)])
    requests = [_request_row(each, model["id"]) for model in models for each in model["running"]]
    if requests:
        print()
        print_table([REQUESTS, *requests])
    return 0


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    gauges, rate = model["gauges"], model["hit_rate"]

    def size(*names: str) -> str:
        found = [gauges[name] for name in names if name in gauges]
        return " of ".join(map(spell_size, found)) or "-"

    return (
        model["id"],
        model["state"],
        size("weight_bytes"),
        size("cache_bytes", "cache_capacity_bytes"),
        size("saved_memory_bytes"),
        size("saved_disk_bytes"),
        str(gauges.get("context_length", "-")),
        "-" if rate is None else f"{rate:.0%}",
    )


def _request_row(request: dict[str, Any], model: str) -> tuple[str, ...]:
    progress = request.get("prompt_progress")
    return (
        request["id"],
        model,
        request["key"] or "-",
        f"{request['seconds']:.1f}",
        f"{progress['processed']}/{progress['total']}" if progress else "-",
        str(request["tokens"]),
    )

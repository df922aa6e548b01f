"""`gateway usage`"""

from argparse import ArgumentParser, Namespace

from gateway.cli.flags import Commands
from gateway.cli.remote import KEY_ADVICE, USUAL_URL, connected, print_table, read

WAITING_SECONDS = 30
HEADINGS = ("DAY", "KEY", "MODEL", "PROMPT", "CACHED", "COMPLETION")
COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")


def add_parser(commands: Commands) -> ArgumentParser:
    parser = commands.add_parser(
        "usage",
        help="show a running gateway's tokens by day, key and model",
        epilog=f"An admin sees every key's, and anyone else their own. {KEY_ADVICE}",
    )
    parser.add_argument(
        "url", nargs="?", default=USUAL_URL, metavar="URL", help="(default: %(default)s)"
    )
    parser.add_argument("--days", type=int, default=30, help="(default: %(default)s)")
    return parser


def run(flags: Namespace) -> int:
    with connected(flags.url, WAITING_SECONDS) as http:
        response = http.get("/admin/usage", params={"days": flags.days})
        if response.status_code == 403:
            response = http.get("/v1/usage", params={"days": flags.days})
        usage = read(response, "data")
    rows = [
        (it["day"], it["key"] or "-", it["model"], *(f"{it[name]:,}" for name in COUNTS))
        for it in usage["data"]
    ]
    totals = (f"{sum(it[name] for it in usage['data']):,}" for name in COUNTS)
    print_table([HEADINGS, *rows, ("total", "", "", *totals)])
    if budget := usage.get("tokens_per_day"):
        print(f"\nToday this key has used {usage['tokens_today']:,} of its {budget:,} tokens.")
    return 0

"""`gateway rm`"""

from argparse import ArgumentParser, Namespace

from gateway.cli.flags import CONFIG_FLAGS, Commands, configured
from gateway.cli.stored import stored_models
from gateway.errors import StartupError, nearest


def add_parser(commands: Commands) -> ArgumentParser:
    parser = commands.add_parser(
        "rm", parents=[CONFIG_FLAGS], help="delete downloads, conversions or saved prompts"
    )
    parser.add_argument("names", nargs="+", metavar="NAME", help="as `gateway models` lists it")
    parser.add_argument("--yes", action="store_true", help="do not ask first")
    return parser


def run(flags: Namespace) -> int:
    with configured(flags) as gateway:
        models = stored_models(gateway)
    for name in set(flags.names) - (known := {each.name for each in models}):
        hint = f"Did you mean '{it}'?" if (it := nearest(name, known)) else "See `gateway models`."
        raise StartupError(f"there is no model '{name}' here. {hint}")
    chosen = [each for each in models if each.name in flags.names]
    for each in (it for it in chosen if not it.delete):
        raise StartupError(
            f"{each.name} is {each.kind}'s, so delete it there. Nothing was deleted."
        )
    print(*chosen, sep="\n")
    if any(each.kind == "downloaded" for each in chosen):
        print("Other programs share the hub's downloads. A conversion has a name of its own.")
    if not (flags.yes or _is_confirmed()):
        print("Nothing was deleted.")
        return 1
    for each in chosen:
        try:
            if each.delete:
                each.delete()
        except OSError as error:
            raise StartupError(f"{each.name} cannot be deleted: {error}") from error
    return 0


def _is_confirmed() -> bool:
    try:
        return input("Delete? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False

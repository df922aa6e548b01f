"""`gateway models`"""

from argparse import ArgumentParser, Namespace

from gateway.cli.flags import CONFIG_FLAGS, Commands
from gateway.cli.stored import spell_size, stored_models


def add_parser(commands: Commands) -> ArgumentParser:
    return commands.add_parser(
        "models", parents=[CONFIG_FLAGS], help="list downloads, conversions and saved prompts"
    )


def run(flags: Namespace) -> int:
    if models := stored_models(flags.config):
        print(*models, f"{spell_size(sum(each.size for each in models)):>9}  in all", sep="\n")
    else:
        print("There are none. `gateway pull SOURCE` fetches one.")
    return 0

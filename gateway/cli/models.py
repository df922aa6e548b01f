"""`gateway models`"""

from argparse import ArgumentParser, Namespace

from gateway.cli.flags import CONFIG_FLAGS, Commands, configured
from gateway.cli.stored import stored_models
from gateway.errors import spell_size


def add_parser(commands: Commands) -> ArgumentParser:
    return commands.add_parser(
        "models", parents=[CONFIG_FLAGS], help="list the models on this machine, and saved prompts"
    )


def run(flags: Namespace) -> int:
    with configured(flags) as gateway:
        models = stored_models(gateway)
    if models:
        print(*models, f"{spell_size(sum(each.size for each in models)):>9}  in all", sep="\n")
    else:
        print("There are none. `gateway pull SOURCE` fetches one.")
    return 0

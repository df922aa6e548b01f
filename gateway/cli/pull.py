"""`gateway pull`"""

from argparse import ArgumentParser, Namespace

from gateway.cli.flags import MODEL_FLAGS, Commands, configured


def add_parser(commands: Commands) -> ArgumentParser:
    return commands.add_parser(
        "pull",
        parents=[MODEL_FLAGS],
        help="download and convert a model, so that it starts with no network",
        epilog="It loads each model once, which shows that nothing is missing.",
    )


def run(flags: Namespace) -> int:
    with configured(flags) as gateway:
        for model in gateway.models:
            with model.plan.open():
                print(f"{model.name} is ready.", flush=True)
    return 0

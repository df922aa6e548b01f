"""`gateway plugins`"""

from argparse import ArgumentParser, Namespace

from gateway.cli.flags import CONFIG_FLAGS, Commands, configured


def add_parser(commands: Commands) -> ArgumentParser:
    return commands.add_parser(
        "plugins", parents=[CONFIG_FLAGS], help="list the plugins, with their hooks and fields"
    )


def run(flags: Namespace) -> int:
    from gateway.api.app import create_app

    with configured(flags) as gateway:
        create_app(gateway)  # It finds the plugins that clash with a route.
        owners = [pair for each in gateway.fields.values() for pair in each.owners.items()]
        for name, found in gateway.plugins.found.items():
            print(f"{name} ({found.origin}){': off' if found.section is None else ''}")
            if found.section is not None:
                print("  hooks: ", ", ".join(gateway.plugins.hooks_of(name)))
            if fields := dict.fromkeys(field for field, owner in owners if owner == name):
                print("  fields:", ", ".join(fields))
    return 0

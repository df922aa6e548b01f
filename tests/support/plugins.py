from pathlib import Path

from gateway import hookimpl

SLOW_BACKEND = {"slow": {"path": str(Path(__file__).with_name("slow_backend.py"))}}
MISBEHAVING = {"misbehaving": {"path": str(Path(__file__).with_name("misbehaving.py"))}}


def plugin(**hooks):
    members = {name: staticmethod(hookimpl(function)) for name, function in hooks.items()}
    return type("Plugin", (), members)

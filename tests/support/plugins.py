from gateway import hookimpl


def plugin(**hooks):
    members = {name: staticmethod(hookimpl(function)) for name, function in hooks.items()}
    return type("Plugin", (), members)

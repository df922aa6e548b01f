"""A plugin under which a draft model does all its work, and then offers the wrong token."""

from gateway import Draft, hookimpl


@hookimpl
def gateway_lifespan():
    add = Draft.add
    Draft.add = lambda draft, token, chance: add(draft, 1000 + (token == 1000), chance)

"""A checkpoint may have a second chat template, for requests with tools."""


def joined(usual: str | None, with_tools: str | None) -> str | None:
    """One template that chooses between them, as transformers does."""
    if not (usual and with_tools):
        return usual or with_tools
    # Jinja drops a template's last line break, and the white space before a tag.
    first, second = (each.removesuffix("\n") + "{{ '' }}" for each in (with_tools, usual))
    return f"{{% if tools %}}\n{first}{{% else %}}\n{second}{{% endif %}}"

"""The secret without which the disk tier's files can be neither read nor matched to a prompt."""

import os
import secrets
import tempfile
from contextlib import suppress

from gateway.settings.schema import state_directory

HEADER = "gateway prompts secret 1\n"


def read_secret() -> str:
    """It is made once, in the state folder, so a copy of the cache does not have it."""
    path = state_directory() / "prompts.secret"
    if not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
            file.write(HEADER + secrets.token_hex(32))
            file.flush()
            os.fsync(file.fileno())
            with suppress(FileExistsError):  # Another server was quicker.
                os.link(file.name, path)
    text = path.read_text(errors="replace")
    if not text.startswith(HEADER) or len(text) < len(HEADER) + 64:
        raise OSError(f"{path} is damaged. Delete it")
    return text

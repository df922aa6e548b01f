"""A checkpoint's tokenizer as transformers loads it, which often is not as tokenizer.json has it.

transformers would bring torch into a server that has no use for it, so this also runs as a program.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from gateway import StartupError

NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


def load(folder: Path) -> dict[str, Any]:
    """Its `definition`, its `chat_template` and its `named` tokens."""
    if "transformers" in sys.modules:
        return _describe(str(folder))
    command = [sys.executable, "-P", "-m", __name__, str(folder)]
    env = os.environ | {"TRANSFORMERS_VERBOSITY": "error"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise StartupError(done.stderr.strip().rpartition("\n")[2] or "its tokenizer did not load.")
    return dict(json.loads(done.stdout.rstrip().rpartition("\n")[2]))


def _describe(folder: str) -> dict[str, Any]:
    from gateway_common.vocabulary import auto_tokenizer

    source = auto_tokenizer(folder, trust_remote_code=False)
    if not hasattr(source, "backend_tokenizer"):
        raise StartupError(f"a {type(source).__name__} is not converted. Set the backend to torch.")
    definition = json.loads(source.backend_tokenizer.to_str())
    named = {name: getattr(source, name) for name in NAMED_TOKENS}
    return {
        "definition": definition | {"truncation": None, "padding": None},
        "chat_template": source.chat_template,
        "named": {name: str(token) for name, token in named.items() if token},
    }


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        print(json.dumps(_describe(sys.argv[1])))
    except StartupError as error:
        sys.exit(str(error))

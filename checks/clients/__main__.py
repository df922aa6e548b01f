"""Real clients against a gateway of our own: python -m checks.clients TEMPLATE [CLIENT...]"""

import logging
import sys
import tempfile
import traceback
from pathlib import Path

from checks.clients.model import Actor
from checks.clients.sessions import SESSIONS, Stage
from gateway.testing.scripted import ScriptedBackend
from tests.support.server import running
from tests.support.upstream import mock_upstream


class Requests(logging.Handler):
    def __init__(self):
        super().__init__()
        self.errors, self.omitted = [], set()

    def emit(self, record):
        fields = record.log_fields
        if fields["method"] == "POST" or fields["status"] == 400:
            self.errors.append(fields.get("error"))
        self.omitted.update(fields.get("omitted", "").split(","))


def check(name, template):
    actor, requests, log = Actor(), Requests(), logging.getLogger("gateway.requests")
    model = {"source": "actor", "backend": "scripted", "chat_template": template}
    config = {"models": {"actor": model}, "prompt_cache": {"disk": False}}
    config |= {"plugins": {"responses": {"path": ":memory:"}}}
    log.setLevel(logging.INFO)
    log.handlers = [requests]
    with (
        running(config, {"scripted": ScriptedBackend(actor=actor)}) as client,
        mock_upstream() as proxy,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
    ):
        stage = Stage(
            client.url, actor, Path(folder), proxy.url.removesuffix("/v1"), requests.errors
        )
        version = stage.run(name, "--version", OLLAMA_HOST=client.url).splitlines()[-1]
        try:
            SESSIONS[name](stage)
        except AssertionError:
            print(f"FAIL {name} {version}\n{traceback.format_exc()}{requests.errors}", flush=True)
            return False
    print(f"pass {name} {version}: {len(requests.errors)} requests", flush=True)
    print(f"  left out: {', '.join(sorted(filter(None, requests.omitted))) or 'nothing'}")
    return True


if __name__ == "__main__":
    template, *names = sys.argv[1:]
    sys.exit(not all([check(name, template) for name in names or SESSIONS]))  # noqa: C419

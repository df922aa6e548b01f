import os
from contextlib import ExitStack

import pytest
from huggingface_hub import constants

from tests.support.reference import SMOL, Reference
from tests.support.scripted import ScriptedBackend, ScriptedRunner
from tests.support.server import running


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """Conversions are made afresh, and the developer's own settings stay out."""
    with pytest.MonkeyPatch.context() as patch:
        # The hub's cache would move along with XDG_CACHE_HOME, and downloads are worth keeping.
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        for name in [name for name in os.environ if name.startswith("GATEWAY_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def reference():
    return Reference(SMOL)


@pytest.fixture(scope="session")
def smol():
    """SmolLM2-135M on llama.cpp, in float32."""
    with running(
        {"models": {"smol": {"source": SMOL, "options": {"quantization": "f32"}}}}
    ) as client:
        yield client


@pytest.fixture
def serve():
    """Starts a server on a scripted runner, which the client then has as `runner`."""
    with ExitStack() as stack:

        def start(runner=None, *, model=None, extra=None, **config):
            runner = runner or ScriptedRunner()
            models = {"fake": {"source": "fake", "backend": "scripted", **(model or {})}}
            plugins = {"scripted": ScriptedBackend(fake=runner), **(extra or {})}
            client = stack.enter_context(running({"models": models, **config}, plugins))
            client.runner = runner
            return client

        yield start


@pytest.fixture(scope="session")
def fake():
    """A scripted server for the tests that need nothing special of it."""
    config = {"models": {"fake": {"source": "fake", "backend": "scripted"}}}
    with running(config, {"scripted": ScriptedBackend(fake=ScriptedRunner())}) as client:
        yield client

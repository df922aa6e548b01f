"""The backends that schedule for themselves, each in front of a real model."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.server import float32, running, wait_until

STAND_IN = Path(__file__).with_name("stand_in")


@contextmanager
def standing_in():
    """As if this machine had TensorRT-LLM and one GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(STAND_IN)
        patch.setenv("PATH", str(STAND_IN), prepend=os.pathsep)
        yield


def serving(model, **config):
    return running({"models": {"m": model}, **config})


@contextmanager
def on_tensorrt(source, plugins=None, settings=None, **options):
    """The client has the stand-in as `llm`, which has forgotten the requests of start-up."""
    model = float32(source, "tensorrt_llm", **options) | (settings or {})
    with standing_in(), running({"models": {"m": model}}, plugins) as client:
        client.llm = client.gateway.models[0].generator._library._llm
        wait_until(lambda: not client.llm.running)
        client.llm.requests.clear()
        client.llm.batches.clear()
        yield client


def in_front_of(url, **options):
    return serving({"source": url, "options": options})


@contextmanager
def on_remote(model):
    with serving(model) as behind, in_front_of(f"{behind.url}/v1") as client:
        yield client


def way(response):
    """Native, stepped, or refused with a 400 that names a parameter and the backend."""
    if response.status_code == 200:
        return response.headers["x-gateway-path"].partition("/")[2]
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "unsupported_parameter"), error
    assert f"cannot honour {error['param']} for" in error["message"]
    assert error["message"].startswith("The backend '")
    return "refused"

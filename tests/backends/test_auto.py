"""`backend: auto`."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gateway import StartupError
from gateway.testing.serving import make_gateway
from tests.support.engines import serving
from tests.support.gguf_files import as_gguf


@pytest.fixture
def choice(monkeypatch):
    """The backend and the reason for a model, on a machine with no GPU unless said."""

    def choose(source, *, cuda=False, absent=(), **model):
        monkeypatch.setattr("shutil.which", lambda name: cuda and name)
        with monkeypatch.context() as patch:
            for module in absent:
                patch.setitem(sys.modules, module, None)
            patch.setattr(torch.cuda, "is_available", lambda: cuda)
            plan = (
                make_gateway({"models": {"m": {"source": str(source), **model}}}, {}).models[0].plan
            )
            backend, _, reason = plan.candidates.choose()
        return f"{backend.name}: {reason}"

    return choose


def test_the_source_the_hardware_and_the_options_decide(choice, toy):
    assert choice(toy()).startswith("llama_cpp: the checkpoint converts")
    assert choice(toy(), cuda=True) == "torch: there is a CUDA GPU"
    assert choice(as_gguf(toy("mamba")), cuda=True) == "llama_cpp: the source is a GGUF file"
    assert choice(toy(), options={"dtype": "float32"}).startswith("torch")
    assert choice(toy(), cuda=True, options={"quantization": "q4"}).startswith("llama_cpp")


def test_a_better_backend_that_is_not_installed_is_named(choice, toy):
    assert "torch: it runs any model of transformers. Not llama_cpp: it needs the" in choice(
        toy(), absent=["llama_cpp"]
    )
    assert "Not torch: it needs the `torch`" in choice(toy(), cuda=True, absent=["transformers"])
    with pytest.raises(StartupError, match=r"(?s)'gemma2'\n.*  torch: .* '\.\[torch\]'"):
        choice(toy("gemma2"), absent=["transformers"])
    with pytest.raises(StartupError, match=r"llama_cpp backend cannot run.* '\.\[llama-cpp\]'"):
        choice(toy(), backend="llama_cpp", absent=["llama_cpp"])


def test_the_choice_is_logged_with_its_reason(toy, caplog):
    caplog.set_level(logging.INFO, "gateway")
    with serving({"source": str(toy("gemma2"))}) as client:
        assert client.gateway.models[0].backend == "torch"
    assert "Loading m on torch: " in caplog.text
    assert "llama_cpp: it cannot convert a checkpoint with the architecture 'gemma2'" in caplog.text


def test_the_serve_script_installs_the_engine_that_will_be_used(toy):
    def extras(*arguments):
        script = Path(__file__).parents[2] / "scripts/_extras.py"
        return subprocess.check_output([sys.executable, script, *arguments], text=True).strip()

    assert extras("a.gguf") == "llama-cpp"
    assert extras(toy("gemma2")) == extras(toy(), "--backend", "torch") == "torch"

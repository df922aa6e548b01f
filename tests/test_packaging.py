import subprocess
import sys


def test_installing_claims_no_stray_names_and_start_up_imports_no_engine(tmp_path):
    code = """
import importlib.util, sys
import gateway.cli
from gateway.core import Core
from gateway.settings.sources import Sources
Core(Sources({}).settings())
assert "gateway_llama_cpp" in sys.modules
assert not {"llama_cpp", "torch", "huggingface_hub", "fastapi"} & sys.modules.keys()
assert not any(map(importlib.util.find_spec, ["backends", "plugins", "config", "scripts"]))
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_help_imports_no_engine():
    command = [sys.executable, "-X", "importtime", "-m", "gateway", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "gateway.cli" in imported
    assert not imported & {"torch", "transformers", "llama_cpp", "llguidance", "ray", "fastapi"}

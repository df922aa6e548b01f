import ast
import re
import subprocess
import sys

import pytest

from gateway import __all__ as PUBLIC  # noqa: N812
from tests.support.pages import ROOT

BUILT_INS = sorted([*ROOT.glob("backends/gateway_*"), *ROOT.glob("plugins/gateway_*")])
ENGINES = ("llama_cpp", "llguidance", "tensorrt_llm", "torch", "transformers")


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


def imports_in(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module == "gateway":
                yield from (f"gateway.{it.name}" for it in node.names if it.name not in PUBLIC)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


def test_the_core_imports_no_engine_and_no_built_in():
    packages = {name.partition(".")[0] for name in imports_in(ROOT / "gateway")}
    assert not packages & {*ENGINES, *(folder.name for folder in BUILT_INS)}


@pytest.mark.parametrize("folder", BUILT_INS, ids=lambda folder: folder.name)
def test_a_built_in_imports_only_public_names_and_no_other_built_in(folder):
    ours = {name.partition(".")[0] for name in imports_in(folder) if re.match("gateway[._]", name)}
    assert ours <= {folder.name, "gateway_common", "gateway_kernels"}

"""Without a compiler, the scripts take llama.cpp from an index of wheels, here one on loopback."""

import os
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.pages import ROOT

VERSION = re.search(r"llama-cpp-python==([\d.]+)", (ROOT / "pyproject.toml").read_text())[1]


def publish(index, name, version, files):
    stem = f"{name.replace('-', '_')}-{version}"
    (index / name).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(index / name / f"{stem}-py3-none-any.whl", "w") as wheel:
        metadata = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }
        for path, text in (
            files | {f"{stem}.dist-info/{k}": it for k, it in metadata.items()}
        ).items():
            wheel.writestr(path, text)


@pytest.mark.slow
def test_a_wheel_is_taken_only_if_it_is_there_and_loads(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / ".venv"], check=True)
    publish(index := tmp_path / "index", "diskcache", "5.6.3", {"diskcache.py": ""})
    handler = partial(SimpleHTTPRequestHandler, directory=index)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        variables = {"LLAMA_CPP_WHEELS": url, "PIP_INDEX_URL": url, "PIP_CONFIG_FILE": os.devnull}

        def outcome(compiler="false"):
            command = ["bash", "-c", "source scripts/_venv.sh; can_have_llama_cpp"]
            env = {
                "PATH": os.environ["PATH"],
                "CXX": compiler,
                "PIP_NO_CACHE_DIR": "1",
                **variables,
            }
            result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
            is_installed = any(tmp_path.glob(".venv/lib/*/site-packages/llama_cpp/*.py"))
            return result.returncode == 0, is_installed, "With a compiler" in result.stderr

        assert outcome(compiler="true") == (True, False, False)
        assert outcome() == (False, False, False)
        publish(index, "llama-cpp-python", VERSION, {"llama_cpp/mtmd_cpp.py": "raise OSError"})
        assert outcome() == (False, False, False)
        publish(index, "llama-cpp-python", VERSION, {"llama_cpp/mtmd_cpp.py": ""})
        assert outcome() == (True, True, True)
        server.shutdown()

"""GGUF files: local, split, and from a hub."""

import hashlib
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gateway import Feed, StartupError
from tests.support.gguf_files import convert, rewrite
from tests.support.process import COMMAND, gateway_process
from tests.support.server import Client


@pytest.fixture
def whole(tiny):
    return convert(tiny)


@pytest.fixture
def parts(whole, tmp_path):
    (tmp_path / "repository").mkdir()
    rewrite(whole, tmp_path / "repository/tiny.gguf", split_max_tensors=8)
    return sorted((tmp_path / "repository").iterdir())


@pytest.fixture
def hub(parts, tmp_path):
    """The environment for a hub on this machine, whose one repository is someone/tiny."""
    files = {part.name: part.read_bytes() for part in parts}
    files["config.json"] = b'{"model_type": "gpt2"}'

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, repository, _, revision, name = self.path.split("/", 5)
            found = {"Repo": repository == "tiny", "Revision": revision in ("main", "a" * 40)}
            found["Entry"] = name in files
            missing = next((what for what in found if not found[what]), None)
            data = b"" if missing else files[name]
            self.send_response(404 if missing else 200)
            if missing:
                self.send_header("X-Error-Code", f"{missing}NotFound")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield os.environ | {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path / "hub")}
        server.shutdown()


def test_any_part_of_a_split_file_loads_the_whole(load, whole, parts):
    assert len(parts) == 3
    rows = [load(path).forward([Feed(0, 0, [5, 6], 1)])[0] for path in (whole, parts[1])]
    assert rows[0].top(5) == rows[1].top(5)
    parts[2].unlink()
    with pytest.raises(StartupError, match=f"there is no file .*{parts[2].name}"):
        load(parts[0])


def test_a_split_file_comes_from_the_hub_and_then_from_its_cache(hub, parts):
    for environment in (hub, hub | {"HF_HUB_OFFLINE": "1"}):
        with gateway_process(f"someone/tiny:{parts[0].name}", env=environment) as process:
            reply = Client(process.url).reply(prompt="the fox", ignore_eos=True)
            assert reply["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("someone/else", "the hub does not offer it"),
        ("someone/tiny:other.gguf", "has no other.gguf"),
        ("someone/tiny", "architecture 'gpt2'. Serve a GGUF"),
        ("./no/such/folder", "neither a file, a folder nor a hub id"),
    ],
)
def test_a_source_that_cannot_be_had_gets_a_message(hub, source, message):
    result = subprocess.run(
        [*COMMAND, source, "--port", "0", "--backend", "llama_cpp"],
        env=hub,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("size", [0, 100, -1000])
def test_a_damaged_file_gets_llama_cpps_reason(load, whole, tmp_path, size):
    (tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[:size])
    with pytest.raises(StartupError, match=r"cannot read .*cut.gguf: .*(fail|error)"):
        load(tmp_path / "cut.gguf")

"""GGUF files: local, split, and from a hub."""

import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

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
    """The environment for a hub on this machine, with someone/tiny and someone/ggufs."""
    files = {part.name: part.read_bytes() for part in parts}
    files["config.json"] = b'{"model_type": "gpt2"}'
    files |= {f"Q8_0/{name}": data for name, data in files.items() if name.endswith(".gguf")}
    listings = {"tiny": [*files, "model.safetensors"], "ggufs": list(files)}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, repository, _, revision, name = self.path.split("/", 5)
            found = {"Repo": repository in listings, "Revision": revision in ("main", "a" * 40)}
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
            if not self.path.startswith("/api/models/"):
                return self.wfile.write(self.do_HEAD())
            names = listings.get(urlsplit(self.path).path.split("/")[4], [])
            siblings = [{"rfilename": name} for name in names]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"id": "a", "siblings": siblings}).encode())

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


@pytest.mark.parametrize("source", ["someone/tiny:{}", "hf.co/someone/ggufs:q8_0"])
def test_a_split_file_comes_from_the_hub_and_then_from_its_cache(hub, parts, source):
    for environment in (hub, hub | {"HF_HUB_OFFLINE": "1"}):
        with gateway_process(source.format(parts[0].name), env=environment) as process:
            reply = Client(process.url).reply(prompt="the fox", ignore_eos=True)
            assert reply["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("someone/else", "the hub does not offer it"),
        ("someone/tiny:other.gguf", "has no other.gguf"),
        ("someone/tiny", "architecture 'gpt2'. Serve a GGUF"),
        (
            "someone/ggufs",
            "several models. Name one of these: Q8_0/tiny-00001-of-00003.gguf, tiny-",
        ),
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


FILES = ["m-Q4_K_M.gguf", "m-Q4_K.gguf", "m.f16.gguf", "m-BF16.gguf", "mmproj-F16.gguf", "a.txt"]
FILES += [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.mark.parametrize(
    ("files", "tag", "found"),
    [
        (FILES, "", "m-Q4_K_M.gguf"),
        (FILES, ":q4_k", "m-Q4_K.gguf"),
        (FILES, ":F16", "m.f16.gguf"),
        (FILES, ":Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        (FILES[3:6], "", "m-BF16.gguf"),
        (FILES[:2], ":Q5_0", "no file for the tag Q5_0. Name one of these: m-Q4_K.gguf, m-Q4_K_M"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], ":Q8_0", "several files for the tag Q8_0"),
    ],
)
def test_a_tag_or_none_finds_its_file(monkeypatch, tmp_path, files, tag, found):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.setattr("gateway_common.hub.list_files", lambda *_: files)
    monkeypatch.setattr("gateway_common.hub.fetch_file", lambda _, name, __: tmp_path / name)
    for source in [f"someone/m{tag}", *([] if tag else [tmp_path])]:
        if found in files:
            assert convert(source) == tmp_path / found
        else:
            with pytest.raises(StartupError, match=found):
                convert(source)


@pytest.mark.parametrize("size", [0, 100, -1000])
def test_a_damaged_file_gets_llama_cpps_reason(load, whole, tmp_path, size):
    (tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[:size])
    with pytest.raises(StartupError, match=r"cannot read .*cut.gguf: .*(fail|error)"):
        load(tmp_path / "cut.gguf")

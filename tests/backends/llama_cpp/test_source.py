"""GGUF files: local, split, and from a hub."""

import subprocess

import pytest

from gateway import Feed, StartupError
from tests.support.gguf_files import convert, rewrite
from tests.support.hub import mock_hub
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
    repositories = {"tiny": files | {"model.safetensors": None}, "ggufs": files}
    with mock_hub(repositories, tmp_path / "hub") as environment:
        yield environment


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
    monkeypatch.setattr("gateway_common.hub.size_of", lambda *_: 0)
    monkeypatch.setattr("gateway_common.hub.fetch_file", lambda _, name, __: tmp_path / name)
    for source in [f"someone/m{tag}", *([] if tag else [tmp_path])]:
        if found in files:
            assert convert(source) == tmp_path / found
        else:
            with pytest.raises(StartupError, match=found):
                convert(source)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<!doctype html>", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: data[:100], "cut short.*llama.cpp says: .*(fail|error)"),
        (lambda data: data[:-1000], "cut short.*llama.cpp says: .*(fail|error)"),
        (lambda data: data.replace(b"llama", b"yacks"), "does not know this form of 'yacks'"),
    ],
)
def test_a_file_that_does_not_load_gets_its_cause(load, whole, tmp_path, damage, cause):
    (tmp_path / "cut.gguf").write_bytes(damage(whole.read_bytes()))
    with pytest.raises(StartupError, match=f"cannot read .*cut.gguf: .*{cause}"):
        load(tmp_path / "cut.gguf")

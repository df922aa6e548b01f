"""Damaged files are mended or refused at load, before any request meets them."""

import random
import shutil

import pytest
from safetensors.torch import load_file, save_file

from gateway import Feed, StartupError
from gateway_llama_cpp import source
from tests.support.server import BACKENDS, running


@pytest.fixture
def folder(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(toy(), tmp_path / "toy")


def test_a_truncated_conversion_is_made_again(folder, load):
    def row():
        return load(folder).forward([Feed(0, 0, [97], 1)])[0].values.tolist()

    expected, [path] = row(), folder.parent.glob("cache/**/*.gguf")
    whole = path.read_bytes()
    for size in (0, 10, 1000, len(whole) - 64, *random.Random(0).sample(range(len(whole)), 4)):
        path.unlink()  # Earlier runners have it mapped.
        path.write_bytes(whole[:size])
        assert (row(), path.read_bytes()) == (expected, whole)


def test_no_other_file_is_discarded_when_it_fails_to_load(folder, load, monkeypatch):
    load(folder)
    [converted], own = folder.parent.glob("cache/**/*.gguf"), folder / "own.gguf"
    own.write_bytes(converted.read_bytes()[:1000])
    with pytest.raises(StartupError, match="cannot read"):
        load(own)

    def out_of_memory(*_):
        raise StartupError("Too large.")

    before = converted.stat().st_mtime_ns
    monkeypatch.setattr(source, "LoadedModel", out_of_memory)
    with pytest.raises(StartupError, match="Too large"):
        load(folder)
    assert (own.stat().st_size, converted.stat().st_mtime_ns) == (1000, before)


@pytest.mark.parametrize("options", [{}, {"pooling": "mean"}], ids=["generating", "embedding"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_model_that_gives_nan_fails_at_load(folder, backend, options):
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"][3, 5] = float("nan")
    save_file(weights, folder / "model.safetensors")
    config = {"models": {"m": {"source": str(folder), "backend": backend, "options": options}}}
    with pytest.raises(StartupError, match=r"'m' cannot load.*gives NaN"), running(config):
        pass

"""A download that stops half way leaves nothing that passes for a model."""

import shutil
from fnmatch import fnmatch

import pytest

from gateway import StartupError
from gateway_common import hub
from tests.support.server import BACKENDS


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_are_fetched_only_after_every_small_file(load, toy, tmp_path, monkeypatch, backend):
    snapshot = tmp_path / ("a" * 40)
    snapshot.mkdir()
    shutil.copy(toy() / "config.json", snapshot)

    def fetch_files(repository, patterns, commit):
        """The disk fills before the last file. Any weights come first."""
        names = sorted(file.name for file in toy().iterdir() if file.name != "config.json")
        wanted = [name for name in names if any(fnmatch(name, each) for each in patterns)]
        for name in sorted(wanted, key=lambda name: "safetensors" not in name)[:-1]:
            shutil.copy(toy() / name, snapshot)
        raise StartupError("No space left on device")

    monkeypatch.setattr(hub, "list_files", lambda *_: ["model.safetensors"])
    monkeypatch.setattr(hub, "is_cached", lambda _, name, revision: (snapshot / name).exists())
    monkeypatch.setattr(hub, "size_of", lambda *_: 0)
    monkeypatch.setattr(hub, "tensor_names", lambda *_: [])
    monkeypatch.setattr(hub, "fetch_file", lambda repository, name, revision: snapshot / name)
    monkeypatch.setattr(hub, "fetch_files", fetch_files)
    for _ in range(2):
        with pytest.raises(StartupError, match="No space"):
            load("someone/tiny", backend=backend)
    assert (snapshot / "tokenizer.json").exists()
    assert not (snapshot / "model.safetensors").exists()

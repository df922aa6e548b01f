"""The default context: the model's own, reduced only to fit the memory."""

import json
import logging
from types import SimpleNamespace

import psutil
import pytest

from gateway import StartupError
from gateway.models import budget
from gateway.utils.free_memory import HostMemory, host_memory
from tests.support.checkpoints import byte_tokenizer, save_checkpoint
from tests.support.plugins import plugin
from tests.support.server import BACKENDS, float32, running

GB = 2**30
OWN = 40960
# Two layers of 8 heads, each with a key and a value of 128 numbers in float32.
TOKEN_BYTES = 2 * 8 * 2 * 128 * 4


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    folder = tmp_path_factory.mktemp("wide")
    return save_checkpoint(folder, byte_tokenizer(), max_position_embeddings=OWN, **heads)


def context_with(monkeypatch, free, model, **others):
    monkeypatch.setattr(budget, "host_memory", lambda: HostMemory(64 * GB, free, free))
    with running({"models": {"m": model, **others}}) as client:
        return client.gateway.models[0].generator.architecture["max_length"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_context_is_the_models_own_until_memory_is_short(wide, monkeypatch, caplog, backend):
    caplog.set_level(logging.INFO)
    model = float32(wide, backend)
    assert context_with(monkeypatch, 32 * GB, model) == OWN
    assert f"the model's own, {OWN} tokens. Set context_length" in caplog.text
    # A long context takes under half. A short one may take most, as it did when that was the limit.
    assert 16384 < (tokens := context_with(monkeypatch, 1.25 * GB, model)) < OWN
    assert f"reduced from {OWN} to {tokens} tokens: 1.3 GB of memory is free" in caplog.text
    assert context_with(monkeypatch, 0.6 * GB, model) == 16384
    assert 4096 < context_with(monkeypatch, 0.2 * GB, model) < 0.2 * GB / TOKEN_BYTES
    with pytest.raises(StartupError, match=r"0\.0 MB is free"):
        context_with(monkeypatch, 0, model)
    model["check_memory"] = False
    assert context_with(monkeypatch, 0, model) == 2048
    assert context_with(monkeypatch, 0, model | {"context_length": 5000}) == 5000


@pytest.mark.slow
def test_models_that_have_yet_to_load_keep_their_share(wide, monkeypatch, tmp_path):
    def context(**other):
        other |= {"lazy": True}
        return context_with(monkeypatch, 4 * GB, float32(wide, "torch"), other=other)

    with (large := tmp_path / "large-00001-of-00002.gguf").open("wb") as file:
        file.truncate(1000)
    with (tmp_path / "large-00002-of-00002.gguf").open("wb") as file:
        file.truncate(3 * GB)
    assert context(source="http://127.0.0.1:1/v1") == OWN
    assert 16384 < context(source=str(wide)) < OWN
    assert context(source=str(large)) == context(source="someone/not-downloaded") == 16384


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/pod/app",
            {"pod/memory.max": 4 * GB, "pod/memory.current": 3 * GB, "pod/app/memory.max": "max"}
            | {"pod/memory.stat": f"file {2 * GB}\nfile_mapped {GB // 2}\nshmem {GB}"},
        ),
        (
            "0::/app",
            {"app/memory.max": 9 * GB, "app/memory.high": 4 * GB, "app/memory.current": 3 * GB}
            | {"app/memory.stat": f"file {GB}\nfile_mapped {GB // 2}"},
        ),
        (
            "4:memory:/app",
            {"memory/memory.limit_in_bytes": 4 * GB, "memory/memory.usage_in_bytes": 3 * GB}
            | {"memory/memory.stat": f"total_cache {GB}\ntotal_mapped_file {GB // 2}"},
        ),
    ],
)
def test_a_cgroups_limit_counts(tmp_path, monkeypatch, line, files):
    machine = SimpleNamespace(total=64 * GB, available=60 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    assert host_memory(tmp_path) == HostMemory(64 * GB, 60 * GB, 60 * GB)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": f"3:cpu:/\n{line}", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory(tmp_path) == HostMemory(4 * GB, 2 * GB, 3 * GB // 2)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_caches_of_several_models_fit_together_once_they_are_full(wide, monkeypatch, backend):
    def memory():  # llama.cpp clears its cache as it loads, and torch fills its own later.
        taken = sum(tokens) * TOKEN_BYTES if backend == "llama_cpp" else 0
        return HostMemory(64 * GB, free - taken, free - taken)

    def note(model):
        tokens.append(model.generator.architecture["max_length"])

    free, tokens = GB // 2, []
    monkeypatch.setattr(budget, "host_memory", memory)
    models = {name: float32(wide, backend) for name in "abc"}
    with running({"models": models}, {"spy": plugin(gateway_model_lifespan=note)}):
        assert free / 2 < sum(tokens) * TOKEN_BYTES < free
        assert min(tokens) > 4096


@pytest.mark.slow
def test_a_compressed_checkpoint_is_planned_at_its_unpacked_size(wide, monkeypatch, tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(GB // 2)
    other = {"source": str(tmp_path), "lazy": True}
    plain = context_with(monkeypatch, 6 * GB, float32(wide, "torch"), other=other)
    packing = {"config_groups": {"a": {"weights": {"num_bits": 4}}}}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": packing}))
    packed = context_with(monkeypatch, 6 * GB, float32(wide, "torch"), other=other)
    assert (plain, packed) == (OWN, 16384)

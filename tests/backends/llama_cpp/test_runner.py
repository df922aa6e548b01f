import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gateway import Feed, StartupError
from gateway_llama_cpp.cores import linux_cores
from tests.support.reference import SMOL, Reference
from tests.support.server import running


def test_batched_forked_and_trimmed_sequences_equal_a_forward_pass(load, tiny):
    runner, reference = load(tiny, quantization="f32"), Reference(tiny)
    runner.forward([Feed(0, 0, [5, 6, 7, 8], 0), Feed(1, 0, [9], 0), Feed(3, 0, [4, 4], 0)])
    runner.fork(0, 2)
    runner.trim(2, 2)
    runner.release(3)
    feeds = [Feed(2, 2, [10, 11], 2), Feed(0, 4, [12], 1), Feed(3, 0, [13], 1), Feed(1, 1, [14], 1)]
    histories = [[5, 6, 10], [5, 6, 10, 11], [5, 6, 7, 8, 12], [13], [9, 14]]
    for row, history in zip(runner.forward(feeds), histories, strict=True):
        expected = reference.logprobs(history)[-1]
        assert [row.logprob(token) for token in range(len(expected))] == pytest.approx(
            expected, abs=1e-3
        )


@pytest.mark.parametrize(
    "options",
    [
        {"cache_tokens": 256, "max_sequences": 5},
        {"cache_tokens": 300, "max_sequences": 256, "batch_tokens": 1},
        {"max_sequences": 1, "batch_tokens": 65536},
    ],
    ids=str,
)
def test_a_crowd_gets_the_same_answers_at_the_edges_of_the_options(tiny, options):
    chance = random.Random(0)
    prompts = [[7] * chance.randint(1, 90) + chance.choices(range(3, 300), k=30) for _ in range(10)]
    request = {"n": 3, "temperature": 0, "max_tokens": 60, "ignore_eos": True, "logprobs": 0}
    model = {"source": str(tiny), "options": {"quantization": "f32", **options}}
    with running({"models": {"tiny": model}}) as client, ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(lambda prompt: client.reply(prompt=prompt, **request), prompts))
    reference = Reference(tiny)
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = prompt + reference.greedy(prompt, 60, eos_token_id=None)
        for choice in reply["choices"]:
            expected = reference.scores(ids)[-60:]
            assert np.allclose(choice["logprobs"]["token_logprobs"], expected, atol=1e-3)


def test_in_deterministic_mode_cold_warm_and_crowded_runs_are_equal_to_the_bit():
    request = {"prompt": "Describe a harbour at dawn.", "temperature": 0, "seed": 3, "logprobs": 1}
    request |= {"max_tokens": 32, "min_tokens": 32}
    with running({"models": {"smol": {"source": SMOL, "deterministic": True}}}) as client:
        cold = client.choice(**request)
        client.reply(prompt="Describe a harbour. " * 30, n=3)
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda _: client.choice(**request), range(8))) == [cold] * 8


def test_limits_that_the_model_cannot_meet_are_refused(load, tiny):
    with pytest.raises(StartupError, match="context_length: the model reads at most 256"):
        load(tiny, context_length=257)
    with pytest.raises(StartupError, match="cache_tokens: should be at least"):
        load(tiny, context_length=200, cache_tokens=100)


TOPOLOGY = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({TOPOLOGY.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}, 4),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "250000 100000"}, 2),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/x\n3:memory:/",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            3,
        ),
    ],
)
def test_threads_follow_the_physical_cores_and_the_quota(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert linux_cores(set(range(8)), tmp_path) == expected

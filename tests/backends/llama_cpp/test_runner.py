import threading

import pytest

from gateway import Feed
from gateway_llama_cpp.runner import LlamaRunner
from tests.support.gguf_files import as_gguf
from tests.support.reference import Reference, assert_reads_like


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


def test_no_thread_that_computed_at_start_up_lives_on(load, tiny, monkeypatch):
    """It would keep a spare team of OpenMP threads, and every later pass would be slower."""
    threads, forward = [], LlamaRunner.forward
    monkeypatch.setattr(
        LlamaRunner,
        "forward",
        lambda *given: threads.append(threading.current_thread()) or forward(*given),
    )
    load(tiny)
    [thread] = threads
    assert thread is not threading.current_thread()
    thread.join(10)
    assert not thread.is_alive()


@pytest.mark.parametrize("architecture", ["gemma2", "gemma3_text", "mamba"])
def test_windows_recurrence_and_scaled_embeddings_equal_transformers(load, toy, architecture):
    folder = toy(architecture)
    assert_reads_like(load(as_gguf(folder)), Reference(folder, attn_implementation="eager"), 0.01)


def test_minicpm_equals_transformers_and_takes_rows_that_are_scaled_already(load, toy):
    reference = Reference(toy("granite"))
    look_up = reference.embed
    # MiniCPM's own code scales tokens as it looks them up, and Granite's only afterwards.
    reference.embed = lambda ids: 12 * look_up(ids)
    assert_reads_like(load(as_gguf(toy("granite"))), reference, 0.01)

"""The CPU backend's threads, which share the batches of tiles of a long block."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from decay_attention import attention, ring_attention
from decay_attention.cpu import backend as cpu_backend
from decay_attention.cpu import schedule as cpu_schedule
from tests.kernels.cases import DECAYS, assert_matches, exact, make_inputs, run
from tests.kernels.context.test_ring import shard
from tests.ranks import on_ranks


@pytest.fixture(autouse=True)
def two_threads_and_short_blocks(monkeypatch):
    monkeypatch.setattr(cpu_schedule, "_SHORT", 0)
    monkeypatch.setattr(cpu_schedule, "_BATCH_TOKENS", 512)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def many_heads(**options):
    return make_inputs(400, batch=2, heads=4, kv_heads=2, documents=2, padding=0.1, **options)


@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("window", [None, 70])
def test_matches_float64_with_the_same_bits_on_any_number_of_threads(decay, window):
    inputs = many_heads(m=300, decay=decay, rate=2)
    first = run(inputs, backend="cpu", window=window)
    assert_matches(first, exact(inputs, window=window))
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        again = run(inputs, backend="cpu", window=window)
        assert all(torch.equal(first[name], again[name]) for name in first)


def assert_two_threads_here_and_in_a_new_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2


def test_one_head_is_shared_by_workers_that_take_one_thread_each(monkeypatch):
    counts, both, forward = {}, threading.Barrier(2, timeout=60), cpu_backend.tiles_forward

    def counted(*arguments):
        if threading.get_ident() not in counts and len(counts) < 2:
            counts[threading.get_ident()] = torch.get_num_threads()
            both.wait()
        return forward(*arguments)

    monkeypatch.setattr(cpu_backend, "tiles_forward", counted)
    with torch.inference_mode():
        inputs = make_inputs(200, heads=1)
        del inputs["d_out"]
        attention(**inputs, backend="cpu")
    assert list(counts.values()) == [1, 1]
    assert_two_threads_here_and_in_a_new_thread()


@pytest.mark.parametrize(
    "failing", ["tiles_forward", "merge"], ids=["in a worker", "in the caller"]
)
def test_an_error_is_raised_and_leaves_the_thread_count_as_it_was(failing, monkeypatch):
    monkeypatch.setattr(cpu_backend, failing, mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        run(many_heads(), backend="cpu")
    assert_two_threads_here_and_in_a_new_thread()


def check_ring():
    inputs = many_heads(rate=2)
    with mock.patch.object(cpu_schedule, "_SHORT", 0):
        assert_matches(run(shard(inputs), ring_attention, backend="cpu"), shard(exact(inputs)))


def test_in_a_ring():
    on_ranks(2, check_ring)

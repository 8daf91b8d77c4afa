"""The three ways to split a sequence give what one device gives."""

import random
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from decay_attention import attention, ring, ring_attention, zigzag_positions
from decay_attention.context import routes
from decay_attention.context.method_table import METHODS
from tests.kernels.cases import DECAYS, make_inputs, run
from tests.kernels.context.test_ring import assert_ring_matches, shard
from tests.kernels.test_operators import Layer, check_kept
from tests.ranks import on_ranks


def drawn(seed, size):
    """Inputs, and a window that ends beside a chunk's edge. All ranks draw the same."""
    pick = random.Random(seed).choice
    chunk, kv_heads = pick([1, 5, 16, 33]), size * pick([1, 1, 2])
    inputs = make_inputs(
        2 * size * chunk, batch=pick([1, 2]), heads=kv_heads * pick([1, 2, 3]), kv_heads=kv_heads,
        d=pick([5, 16]), decay=list(DECAYS)[seed % 5], documents=pick([0, 2, 9]),
        padding=pick([0, 0, 0.3]), sinks=pick([False, True]), seed=seed,
    )  # fmt: skip
    window = max(1, chunk * pick(range(2 * size + 1)) + pick([0, 1, 2]))
    return inputs, pick([None, window, window])


def check_stats(inputs, window, method):
    inputs = {name: x for name, x in inputs.items() if name != "d_out"}
    options = {"window": window, "return_stats": True}
    found = ring_attention(**shard(inputs), method=method, **options)[1]
    expected = attention(**inputs, backend="reference", **options)[1]
    for name, x in shard({"lse": expected.lse, "reach": expected.reach}).items():
        torch.testing.assert_close(getattr(found, name), x, rtol=1e-4, atol=1e-4)
    assert found.pairs.shape == inputs["q"].shape[:2]
    if method == "all_to_all":
        by_rank = found.pairs.chunk(dist.get_world_size(), 1)
        assert [bool(x.any()) for x in by_rank].count(True) == 1 and by_rank[dist.get_rank()].all()


def check_refusals():
    inputs = shard(make_inputs(24, heads=5, kv_heads=5))
    del inputs["d_out"]
    with pytest.raises(ValueError, match=r"5 key/value heads.*'ring' or 'all_gather'$"):
        ring_attention(**inputs, method="all_to_all")
    with pytest.raises(ValueError, match="one of ring, all_gather, all_to_all; got 'ulysses'"):
        ring_attention(**inputs, method="ulysses")


def check_methods(seeds):
    check_refusals()
    check_tokens_sent()
    for seed in seeds:
        inputs, window = drawn(seed, dist.get_world_size())
        for method in METHODS:
            assert_ring_matches(inputs, window=window, method=method)
            if seed % 3 == 0:
                check_stats(inputs, window, method)
                options = {"ring": dist.group.WORLD, "method": method, "window": window}
                check_kept(shard(inputs), Layer, **options)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_results_stats_kept_results_and_messages(size):
    on_ranks(size, check_methods, range(10 * size, 10 * size + 7))


def check_triton():
    for method in ("all_gather", "all_to_all"):
        inputs = make_inputs(80, kv_heads=2, documents=2, padding=0.1, sinks=True)
        assert_ring_matches(inputs, window=30, method=method, backend="triton")


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py has them over NCCL")
def test_triton():
    on_ranks(2, check_triton)


def tokens_in_messages(inputs, window):
    """The keys that a pass sends, and the gradients that the backward pass does."""
    tokens, transfer, inputs = Counter(), routes._transfer, shard(inputs)

    def counted(message, room, group, shift, tag):
        if message is not None:  # k and v take 512 bytes a token, and all positions 256
            tokens[tag] += len(message) // 512
        return transfer(message, room, group, shift, tag)

    with mock.patch.object(routes, "_transfer", counted):
        run(inputs, ring_attention, window=window)
    return tokens[routes._KEYS_TAG] / 2, tokens[routes._GRADIENTS_TAG]


def check_tokens_sent():
    rank, size, length = dist.get_rank(), dist.get_world_size(), 8
    n = size * length
    inputs = make_inputs(n, d=64, decay="none")
    for window in (None, 1, 2, 5, 6, 10, n - 4, n):
        place = length, rank, size, window
        found = tokens_in_messages(inputs, window)
        assert found == (ring.tokens_sent(*place), ring.gradient_tokens_sent(*place))


@pytest.mark.parametrize(("size", "length"), [(1, 4), (2, 2), (3, 6), (4, 8), (8, 4)])
def test_the_tokens_sent_are_just_those_that_a_window_reaches(size, length):
    positions = [zigzag_positions(size * length, rank, size) for rank in range(size)]
    back = torch.stack(positions)[:, None, :, None] - torch.stack(positions)[:, None]
    for window in range(1, size * length + 2):
        needed = ((back >= 0) & (back < window)).any(2).sum(2).fill_diagonal_(0)  # [by, from]
        for rank in range(size):
            assert ring.tokens_sent(length, rank, size, window) == needed[:, rank].sum()
            assert ring.gradient_tokens_sent(length, rank, size, window) == needed[rank].sum()

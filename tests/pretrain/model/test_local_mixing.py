"""The tokens that a layer looks back at: across zigzag shards, documents, padding and caches."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from decay_attention import zigzag_split
from decay_attention.context.zigzag import zigzag_before
from pretrain.errors import UserError
from pretrain.model.local_mixing import Recent
from pretrain.runs.loading import load_config
from pretrain.training.preflight import check_config
from tests.pretrain.decoding import formulas
from tests.pretrain.decoding.tiny import assert_close, build
from tests.pretrain.hf.modeling.test_model import CACHE, TOKENS, hybrid, new_cache
from tests.ranks import on_ranks


def shift_on_a_ring(lengths, lookback):
    rank, size = dist.get_rank(), dist.get_world_size()
    for length in lengths:
        torch.manual_seed(0)
        whole = torch.randn(2, 3, length, 4, dtype=float, requires_grad=True)
        d_out = torch.randn(lookback, *whole.shape, dtype=float)
        starts = (torch.rand(2, length) < 0.15) * torch.arange(length)
        positions = torch.arange(length) - starts.cummax(1).values
        expected = torch.stack([
            whole.roll(n, 2) * (positions >= n)[:, None, :, None] for n in range(1, lookback + 1)
        ])  # fmt: skip
        (d_whole,) = torch.autograd.grad(expected, whole, d_out)

        shard = zigzag_split(whole.detach(), rank, size, 2).requires_grad_()
        before = zigzag_before(shard.split([1, 2], 1), lookback)
        recent = Recent(shard, before, zigzag_split(positions, rank, size))
        found = torch.stack([recent.back(n) for n in range(1, lookback + 1)])
        assert torch.equal(found, zigzag_split(expected, rank, size, 3))
        (d_shard,) = torch.autograd.grad(found, shard, zigzag_split(d_out, rank, size, 3))
        torch.testing.assert_close(d_shard, zigzag_split(d_whole, rank, size, 2))


@pytest.mark.parametrize("ranks", [1, 3])
def test_shards_see_the_whole_sequences_tokens_even_if_a_chunk_is_shorter_than_the_lookback(ranks):
    on_ranks(ranks, shift_on_a_ring, [6, 12, 18, 60], 3)


@settings(max_examples=20)
@given(
    lengths=st.lists(st.integers(1, 12), min_size=2, max_size=4),
    mixing=st.sampled_from(["kv_shift", "conv"]),
)
@torch.no_grad()
def test_packed_documents_are_mixed_and_cut_off_as_each_alone(lengths, mixing):
    model = hybrid(local_mixing=mixing, cutoff=2)
    torch.manual_seed(sum(lengths))
    tokens = torch.randint(257, (1, sum(lengths)))
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    expected = [formulas.forward(model, x).logits for x in tokens[0].split(lengths)]
    assert_close(model(tokens, None, positions, use_cache=False).logits[0], torch.cat(expected))


@pytest.mark.parametrize("kind", ["static", "dynamic", "bare"])
@pytest.mark.parametrize("mixing", ["kv_shift", "conv"])
@torch.no_grad()
def test_a_cache_can_be_cropped_anywhere(kind, mixing):
    model = hybrid(local_mixing=mixing, layer_windows=[9, 0] if kind == "bare" else [])
    cache, expected = new_cache(kind, model), formulas.forward(model, TOKENS[0]).logits
    model(TOKENS, **{CACHE: cache})
    for kept in (31, 12, 2, 1):
        cache.crop(kept - TOKENS.shape[1])
        found = [
            model(x, **{CACHE: cache}).logits[0] for x in TOKENS[:, kept:].tensor_split([1], 1)
        ]
        assert_close(torch.cat(found), expected[kept:])


@pytest.mark.parametrize("mixing", ["kv_shift", "conv"])
def test_mixing_changes_the_logits_and_wants_its_own_cache(mixing):
    model, plain = build("alibi", local_mixing=mixing), build("alibi")
    plain.load_state_dict(model.state_dict(), strict=False)
    assert (model(TOKENS).logits - plain(TOKENS).logits).abs().max() > 0.1
    with pytest.raises(ValueError, match="filled by another model"):
        model(TOKENS, **{CACHE: plain(TOKENS)[CACHE]})


TEMPLATE = """
from pretrain.model.local_mixing import LocalMixing

class Mine(LocalMixing):
    {setting}
    def forward(self, x, q, k, v):
        return q.now, {key}, v.now
"""


@pytest.mark.parametrize(
    ("setting", "key", "keys", "error"),
    [
        ("", "k.back(2)", "", r"mine.py:7: ValueError: back\(2\) is outside the 1 tokens"),
        ("", "k.back(-1)", "", r"back\(-1\) is outside"),
        ("mixes_queries = False", "q.back(1)", "", "mixes_queries"),
        ("lookback = 65", "k.now", "", "lookback is 65, and must be from 1 to 64"),
        ("lookback = 8", "k.now", "model.layer_windows=8", "below any of model.layer_windows"),
        ("", "k.now[:, :1]", "", "k must keep its shape"),
        ("", "k.now.roll(1, 2)", "parallel.context=2", "`k` of layer 0 changes on a zigzag shard"),
        ("", "k.now - k.now.mean(1, True)", "parallel.tensor=2", "changes on rank 0 of 2"),
        ("", "k.now", "model.local_mixing_options.size=2", "unexpected keyword argument 'size'"),
        ("", "k.now", "model.local_mixing=conv model.local_mixing_options.identity=no", "true or"),
        ("", "k.now", "model.local_mixing=shift", "choose none, kv_shift, conv, or your own"),
    ],
)
def test_a_fault_is_named_before_training(tmp_path, setting, key, keys, error):
    (tmp_path / "mine.py").write_text(TEMPLATE.format(setting=setting, key=key))
    with pytest.raises(UserError, match=rf"model\.local_mixing.*{error}"):
        check_config(
            load_config("tiny", [f"model.local_mixing={tmp_path}/mine.py:Mine", *keys.split()])
        )

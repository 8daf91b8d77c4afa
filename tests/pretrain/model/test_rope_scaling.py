"""Each scaling against transformers' own rotary embedding."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from pretrain.config.model import ModelConfig, RopeConfig
from pretrain.model.builtin_encodings import Rope
from pretrain.model.encoding import Site

pytestmark = pytest.mark.quick

POSITIONS = torch.tensor([[0, 1, 17, 4095, 65_000]])


def assert_turns_like(size, ours, theirs, length=65_001):
    """`length` is the `max_position_embeddings` of theirs."""
    options = RopeConfig(**ours).model_dump()
    rope = Rope(Site(0, 1, size, 1, 1, size, slice(None), slice(None)), **options)
    parameters = {"rope_theta": options["base"], "rope_scaling": dict(theirs)}
    rotary = LlamaRotaryEmbedding(
        LlamaConfig(head_dim=size, max_position_embeddings=length, **parameters)
    )
    q = torch.randn(1, 1, 5, size, generator=torch.Generator().manual_seed(0))
    expected = apply_rotary_pos_emb(q, q, *rotary(q, POSITIONS))[0]
    assert torch.equal(rope.frequencies(q.device), rotary.inv_freq)
    torch.testing.assert_close(rope(None, q, q, POSITIONS).q, expected)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    size=st.sampled_from([4, 12, 64, 128]),
    base=st.floats(10, 1e7),
    factor=st.floats(1, 64),
    length=st.integers(8, 32_768),
    limits=st.tuples(st.floats(0.5, 2), st.floats(2.5, 64)),
    truncate=st.booleans(),
    amplitude=st.none() | st.floats(0.5, 2),
)
def test_scalings_are_transformers(size, base, factor, length, limits, truncate, amplitude):
    yarn = {"beta_slow": limits[0], "beta_fast": limits[1], "truncate": truncate}
    llama3 = {"low_freq_factor": limits[0], "high_freq_factor": limits[1]}
    pairs = torch.linspace(1, factor, size // 2).tolist()
    scaled = {"attention_factor": amplitude}
    lists = {"short_factor": pairs, "long_factor": pairs}
    for name, ours, theirs in (
        ("yarn", yarn | scaled, yarn | scaled),
        ("llama3", llama3, llama3),
        ("longrope", {"pair_factors": pairs} | scaled, lists | scaled),
    ):
        assert_turns_like(
            size,
            ours | {"base": base, "scaling": name, "factor": factor, "original_length": length},
            theirs
            | {"rope_type": name, "factor": factor, "original_max_position_embeddings": length},
            length,  # transformers 4 reads longrope's original length from here
        )
    assert_turns_like(size, {"base": base}, {"rope_type": "default"})
    assert_turns_like(
        size,
        {"base": base, "scaling": "linear", "factor": factor},
        {"rope_type": "linear", "factor": factor},
    )


def test_ntk_is_the_dynamic_scaling_held_at_one_length():
    site = Site(0, 1, 64, 1, 1, 64, slice(None), slice(None))
    ours = Rope(site, scaling="ntk", factor=8.0).frequencies(torch.device("cpu"))
    parameters = {"rope_type": "dynamic", "factor": 1.0}
    rotary = LlamaRotaryEmbedding(
        LlamaConfig(head_dim=64, max_position_embeddings=512, rope_scaling=parameters)
    )
    rotary(ours, torch.tensor([[8 * 512 - 1]]))
    torch.testing.assert_close(ours, rotary.inv_freq, atol=0, rtol=1e-6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"factor": 2}, "factor has no effect with model.rope.scaling=none"),
        ({"scaling": "linear", "beta_fast": 8}, "choose yarn, or set it to 32"),
        ({"scaling": "yarn", "factor": 2}, "needs model.rope.original_length"),
        ({"scaling": "yarn", "original_length": 8, "beta_slow": 40}, "must not be below"),
        ({"scaling": "llama3", "original_length": 8, "low_freq_factor": 4}, "must be above"),
        ({"scaling": "longrope", "original_length": 8, "pair_factors": [1]}, "head's 16 pairs"),
    ],
)
def test_keys_that_do_not_suit_the_scaling_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        ModelConfig(rope=keys)

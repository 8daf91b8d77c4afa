"""Patterns, windows, sinks, the output gate and the length scale, against the formulas."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import Trainer, TrainingArguments

from pretrain.config.encoding_parts import BUILTIN_ENCODINGS
from pretrain.decoding import PCD
from pretrain.decoding.attention_rows import visit_attention
from pretrain.decoding.decoder import Decoder
from pretrain.model.encoding import Encoded
from pretrain.model.length_scale import LengthScale, _log_growth
from tests.pretrain.decoding import formulas
from tests.pretrain.decoding.test_pcd import check_steps
from tests.pretrain.decoding.tiny import PROMPTS, assert_close, build

pytestmark = pytest.mark.quick

SCALED = ["rope", "alibi+qdecay", "rope+qdecay", "fox+qdecay", "p-rope+gape"]


@settings(max_examples=30)
@given(
    names=st.lists(st.sampled_from(list(BUILTIN_ENCODINGS)), min_size=1, max_size=2),
    windows=st.lists(st.sampled_from([0, 1, 5, 12, 99]), max_size=2),
    sinks=st.booleans(),
    output_gate=st.booleans(),
    scale=st.sampled_from(["none", "length", "reach"]),
)
def test_any_mix_decodes_with_a_cache_and_padding(names, windows, sinks, output_gate, scale):
    options = {"layer_encodings": names, "layer_windows": windows, "sinks": sinks}
    options |= {"output_gate": output_gate, "length_scale": scale, "trained_length": 6}
    model = build(names[0], **options)
    check_steps(Decoder(), model, lambda tokens: formulas.forward(model, tokens).logits)

    found, rows = [], torch.tensor([0, 7, 32])
    visit_attention(model, PROMPTS[0], rows, found.append)
    expected = [x[:, rows] for x in formulas.forward(model, PROMPTS[0]).attention]
    assert_close(torch.stack(found), torch.stack(expected))


@pytest.mark.parametrize("kind", SCALED)
@pytest.mark.parametrize("scale", ["length", "reach"])
def test_the_scale_acts_only_past_the_trained_length_of_each_document(kind, scale):
    plain, scaled = build(kind), build(kind, length_scale=scale, trained_length=8)
    tokens = torch.tensor([PROMPTS[0]])
    before, after = plain(tokens).logits[0], scaled(tokens).logits[0]
    assert torch.equal(before[:8], after[:8])
    assert (before[8:] - after[8:]).abs().max() > 0.01
    assert_close(after, formulas.forward(scaled, PROMPTS[0]).logits)

    positions = torch.arange(tokens.shape[1]).repeat(2)[None]
    packed = scaled(tokens.repeat(1, 2), position_ids=positions, use_cache=False).logits[0]
    assert_close(packed, after.repeat(2, 1))


@pytest.mark.parametrize("kind", ["alibi+qdecay", "fox+qdecay", "rope+qdecay"])
def test_pcd_scales_each_pass_by_its_own_rate(kind):
    model = build(kind, length_scale="reach", trained_length=6)
    check_steps(PCD(), model, lambda tokens: formulas.pcd(model, tokens))


@pytest.mark.parametrize("rate", [0, 1e-40, 1e-9, 1e-4, 0.5, 1e9])
def test_reach_at_extreme_rates_and_positions(rate):
    q, n = torch.ones(1, 1, 1, 2, dtype=torch.float32), 1 << 20
    encoded = Encoded(q, q, rate=torch.full((1, 1, 1), rate))
    found = LengthScale("reach", 128, None).queries(encoded, torch.tensor([[n - 1]]), None)
    keys = (-rate * torch.arange(n, dtype=torch.float64)).exp()
    expected = 1 + (keys.sum() / keys[:128].sum()).log() / math.log(128)
    assert found[0, 0, 0, 0].item() == pytest.approx(expected.item(), rel=1e-6)


def test_a_scaled_model_can_be_fine_tuned_past_its_length():
    model = build("fox+qdecay", length_scale="reach", trained_length=4).requires_grad_().train()
    tokens = torch.tensor([PROMPTS[0]])
    model(tokens, labels=tokens).loss.backward()
    assert all(x.grad.isfinite().all() and x.grad.any() for x in model.parameters())


def test_inductor_keeps_the_length_scale_of_a_query_with_its_decay_off():
    rate, seen = torch.tensor([0, 1e-9, 1e-4, 1e-2] * 8), torch.full((32,), 4096.0)
    weights = (-rate.double()[:, None] * torch.arange(4096)).exp()
    expected = (weights.sum(1) / weights[:, :128].sum(1)).log().float()
    torch.testing.assert_close(torch.compile(_log_growth)(seen, 128, rate), expected)


def test_transformers_trainer_evaluates_it(tmp_path):
    model, tokens = build("fox+qdecay"), torch.arange(9)
    labels = tokens.where(tokens > 0, -100)  # Trainer 4.57 would count the first as a target
    arguments = TrainingArguments(tmp_path, report_to=[], use_cpu=True)
    found = Trainer(model, arguments).evaluate([{"input_ids": tokens, "labels": labels}])
    assert found["eval_loss"] == pytest.approx(model(tokens[None], labels=labels[None]).loss.item())

"""What people do to an export as they fine-tune it: add parts, pack, accumulate and prefix."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache, Trainer, TrainingArguments

from pretrain.hf.modeling import modeling_decay
from pretrain.hf.modeling.modeling_decay import DecayForCausalLM
from pretrain.model.encoding import Encoding
from tests.pretrain.decoding import formulas
from tests.pretrain.decoding.tiny import assert_close, build
from tests.pretrain.hf.modeling.test_model import CACHE, TOKENS, hybrid


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("encoding", ["fox+qdecay", "rope+gape"])
def test_new_parts_start_as_in_training_and_stored_ones_stay(tmp_path, encoding, dtype):
    stored = build("alibi+qdecay" if "qdecay" in encoding else "rope")
    stored.save_pretrained(tmp_path)
    options = {"sinks": True, "output_gate": True, "local_mixing": "conv", "encoding": encoding}
    model = DecayForCausalLM.from_pretrained(tmp_path, dtype=dtype, **options)
    model.init_weights()  # a second time changes nothing
    kept, sizes = dict(stored.named_parameters()), model.config.as_architecture()
    for layer in range(2):
        for name, value in sizes.build_parts(layer, {}, dtype).named_parameters(layer):
            expected = kept.get(name, value)
            torch.testing.assert_close(model.get_parameter(name), expected, atol=0, rtol=0)


def test_another_encoding_replaces_the_users_or_is_refused(monkeypatch):
    monkeypatch.setitem(modeling_decay.USER_CLASSES, "encoding", Encoding)
    assert type(build("fox").model.layers[0].self_attn.encoding).__name__ == "Fox"
    with pytest.raises(ValueError, match=r"needs encoding_options\['qdecay'\]"):
        build("fox+qdecay", encoding_options={})
    with pytest.raises(ValueError, match="'covn' is neither built in"):
        build("fox", local_mixing="covn")


@pytest.mark.parametrize("head", ["Sequence", "Token"])
def test_accumulation_leaves_a_classifiers_step_as_it_is(tmp_path, head):
    def trained(batch):
        torch.manual_seed(0)
        config = build("fox", num_labels=3, pad_token_id=0, classifier_dropout=0.0).config
        model = getattr(modeling_decay, f"DecayFor{head}Classification")(config)
        arguments = TrainingArguments(
            tmp_path, report_to=[], use_cpu=True, optim="sgd", learning_rate=1, max_grad_norm=0,
            max_steps=1, save_strategy="no", per_device_train_batch_size=batch,
            gradient_accumulation_steps=4 // batch,
        )  # fmt: skip
        rows = [
            {"input_ids": x, "labels": x % 3 if head == "Token" else x[0] % 3}
            for x in TOKENS[0, :32].view(4, 8)
        ]
        Trainer(model, arguments, train_dataset=rows).train()
        return model.score.weight

    torch.testing.assert_close(trained(1), trained(4))


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(1, 9), min_size=2, max_size=3),
    padding=st.sampled_from([0, 0.3]),
    filler=st.sampled_from([0, 1, 99]),
)
@torch.no_grad()
def test_positions_that_restart_separate_documents_under_any_mask(lengths, padding, filler):
    model, documents = hybrid(), TOKENS[0, : sum(lengths)].split(lengths)
    torch.manual_seed(sum(lengths))
    width = round(sum(lengths) * (1 + padding))
    real = torch.randperm(width)[None] < sum(lengths)
    tokens, positions = torch.zeros(1, width).long(), torch.full((1, width), filler)
    tokens[real], positions[real] = torch.cat(documents), torch.cat([*map(torch.arange, lengths)])
    expected = torch.cat([formulas.forward(model, x).logits for x in documents])
    assert_close(model(tokens, real.long(), positions).logits[real], expected)


def test_a_prefix_is_never_dropped_and_never_joins_documents():
    def prefix():
        cache = DynamicCache()
        for layer in range(2):
            cache.update(*torch.ones(2, 1, 2, 3, 16), layer)
        return {CACHE: cache}

    model = build("alibi").requires_grad_().train()
    assert (model(TOKENS, **prefix()).logits - model(TOKENS).logits).abs().max() > 0.1
    with pytest.raises(ValueError, match="cannot follow a cache or a prefix"):
        model(TOKENS, position_ids=torch.arange(11).repeat(3)[None], **prefix())
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with pytest.raises(ValueError, match="gradient_checkpointing_disable"):
        model(TOKENS, **prefix())

"""test_layouts.py has the penalty in every layout."""

import pytest
import torch

from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.errors import UserError
from pretrain.model.loss import IGNORED
from tests.pretrain.small_runs import in_layout, metrics_of, new_trainer, small_config

WEIGHT = 3.0


def by_autograd(config):
    """The penalty of the first batch as the manual gives it, and its gradients by name."""
    from pretrain.training.forward_backward import _model_inputs

    trainer, rates = new_trainer(config), []
    for layer in trainer.model.attention_layers():
        layer.encoding.register_forward_hook(lambda _, __, encoded: rates.append(encoded.rate))
    (batch,), _ = trainer.loader.training(1)
    trainer.model(*_model_inputs(batch, config, None))
    counted = batch.targets != IGNORED
    assert not counted.all()
    shares = 1 / (1 + torch.stack(rates).double() * config.train.seq_len)
    penalty = WEIGHT * shares.mean((0, 2))[counted].mean()
    named = {parts[0].name: x for x, parts in trainer.shards if len(parts) == 1}
    gradients = torch.autograd.grad(penalty, list(named.values()), allow_unused=True)
    return penalty.item(), {k: v for k, v in zip(named, gradients, strict=True) if v is not None}


def test_the_metric_and_the_gradient_are_the_formulas(data, tmp_path):
    keys = ["train.steps=1", "train.clip=1e9", "data.packing=best_fit"]
    plain, penalised = (
        small_config(data, tmp_path / str(x), *keys, f"train.reach_penalty={x}")
        for x in (0, WEIGHT)
    )
    ((penalty, gradients),) = in_layout(by_autograd, [plain])
    (without,), (metrics,) = in_layout(metrics_of, [plain, penalised])
    assert metrics["reach_penalty"] == pytest.approx(penalty, rel=1e-5)
    assert metrics["loss"] == without["loss"]
    assert sum("gate.bias" in name for name in gradients) == 2
    first, second = (latest_checkpoint(x.run_dir) for x in (plain, penalised))
    for name, expected in gradients.items():
        moved = second.read(name, "exp_avg") - first.read(name, "exp_avg")
        found = moved / (1 - plain.train.beta1)
        torch.testing.assert_close(found, expected[: len(found)], rtol=1e-3, atol=1e-5)


def test_it_is_refused_without_qdecay(data, tmp_path):
    with pytest.raises(UserError, match=r"train\.reach_penalty is for QDecay"):
        small_config(data, tmp_path, "model.encoding=rope+gape", "train.reach_penalty=0.1")

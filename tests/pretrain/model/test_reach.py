"""The reach penalty and the cutoff, against their formulas in float64."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.data.batches import pack
from pretrain.decoding import PCD
from pretrain.errors import UserError
from pretrain.hf.exporting.export import export
from pretrain.hf.importing.import_model import import_model
from pretrain.hf.loading import load_model
from pretrain.runs.loading import load_config
from pretrain.runs.metrics import read_metrics
from pretrain.training.preflight import check_config, preflight
from tests.pretrain.decoding import formulas
from tests.pretrain.decoding.test_pcd import check_steps
from tests.pretrain.decoding.tiny import BASE, SPAN, assert_close, build
from tests.pretrain.hf.modeling.test_model import TOKENS
from tests.pretrain.small_runs import PENALTY, in_layout, metrics_of, small_config
from tests.pretrain.steering import Run, launch

LENGTH, WEIGHT = 64, 3.0
AS_IN_THE_FORMULAS = ("model.qk_norm=false", f"model.rope.base={BASE}", f"model.gape.span={SPAN}")
# Adam's first moment is then the gradient, and the weights stay as they were.
ONE_GRADIENT = ("train.steps=1", "train.lr=0", "train.clip=0", "train.beta1=0")
MODELS = [
    ("alibi+qdecay", "model.local_mixing=kv_shift"),
    ("fox+qdecay", "model.local_mixing=conv"),
    ("rope+gape", "model.local_mixing=none"),
    ("rope+qdecay", "model.decay.protected=4"),
]


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    keys = [*AS_IN_THE_FORMULAS, *ONE_GRADIENT, *PENALTY, f"train.reach_penalty={WEIGHT}"]
    keys += [f"train.seq_len={LENGTH}", "attention.tolerance=0", "validation.sequences=0"]
    configs = [
        small_config(data, tmp_path_factory.mktemp("run"), *keys, f"model.encoding={name}", option)
        for name, option in MODELS
    ]
    in_layout(metrics_of, configs)
    return configs


@pytest.mark.parametrize("index", range(len(MODELS)), ids=[x for x, _ in MODELS])
def test_a_step_has_the_formulas_loss_penalty_and_gradient(runs, index):
    config = runs[index]
    model, mix = load_model(str(config.run_dir))[0], preflight(config).mix
    weights = {name: x.double().requires_grad_() for name, x in model.state_dict().items()}
    batch = pack([mix.read(n) for n in range(config.train.global_batch)], LENGTH)

    loss, penalties, counted, are_off = 0, [], [], False
    for tokens, targets, documents, *_ in zip(*batch, strict=True):
        sizes = documents.bincount().tolist()
        passes = [formulas.forward(model, x, weights=weights) for x in tokens.split(sizes)]
        logits = torch.cat([x.logits for x in passes])
        loss += cross_entropy(logits, targets, reduction="sum") / (batch.targets >= 0).sum()
        for document in passes:
            for rate, steps in document.gates:
                mean_step = steps.detach().cumsum(1) / torch.arange(1, steps.shape[1] + 1)
                penalties.append(1 / (1 + rate * mean_step * LENGTH / 8))
                are_off |= bool((rate == 0).any())
        counted += [x >= 0 for x in targets.split(sizes) for _ in range(config.model.layers)]
    penalty = WEIGHT * torch.cat(penalties, 1)[:, torch.cat(counted)].mean()
    assert are_off == ("qdecay" in config.model.encoding)

    (row,) = read_metrics(config.run_dir)
    assert (row["loss"], row["reach_penalty"]) == pytest.approx((loss.item(), penalty.item()), 1e-5)
    gradients = torch.autograd.grad(loss + penalty, list(weights.values()))
    checkpoint = latest_checkpoint(config.run_dir)
    for name, expected in zip(weights, gradients, strict=True):
        error = (checkpoint.read(name, "exp_avg") - expected).norm()
        assert error <= 1e-4 * expected.norm() + 1e-7, name


@pytest.mark.parametrize("encoding", ["alibi+qdecay", "fox+qdecay", "rope+qdecay"])
def test_the_cutoff_acts_only_past_the_trained_length(encoding):
    plain, cut = (build(encoding, trained_length=12, cutoff=x) for x in (0, 8))
    before, after = plain(TOKENS).logits[0], cut(TOKENS).logits[0]
    assert torch.equal(before[:12], after[:12])
    assert (before - after)[12:].abs().max() > 0.1
    assert_close(after, formulas.forward(cut, TOKENS[0]).logits)


def test_pcds_local_pass_is_not_cut_off():
    model = build("alibi+qdecay", trained_length=4, cutoff=8)
    check_steps(PCD(), model, lambda tokens: formulas.pcd(model, tokens))


def test_the_cutoff_survives_an_export_and_an_import(runs, tmp_path):
    assert export(runs[0].run_dir, tmp_path / "out").config["cutoff"] == 4
    sizes = import_model(str(tmp_path / "out"), tmp_path / "in")
    assert (sizes.cutoff, sizes.trained_length, sizes.local_mixing) == (4, LENGTH, "kv_shift")


def penalised_then_extended_then_not(run):
    run.train("train.steps=1")
    run.train("train.steps=4", "train.reach_penalty=0.1")
    run.train("train.steps=20", "train.stop_after=5", "train.reach_penalty=0.1")
    run.train("train.steps=20", "train.stop_after=6")


def test_the_penalty_begins_half_way_goes_on_in_a_longer_run_and_leaves_its_cutoff(data, tmp_path):
    """The checkpoint's probe is longer than the sequences, so the export is held to its cutoff."""
    run = Run(data, tmp_path / "run", "model.encoding=fox+qdecay", "parallel.context=2")
    launch(2, penalised_then_extended_then_not, run)
    assert [row["step"] for row in read_metrics(run.folder) if "reach_penalty" in row] == [3, 4, 5]
    assert export(run.folder, tmp_path / "out").config["cutoff"] == 4
    assert run.spec("model.qdecay.cutoff=0").architecture.cutoff == 0
    keys = [f"init_from={run.folder}", "train.seq_len=32"]
    child = small_config(data, tmp_path / "child", *keys, sized=False)
    assert preflight(child).architecture.cutoff == 4


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ("model.encoding=rope train.reach_penalty=0.1", "no learned rate to penalise"),
        ("model.encoding=fox train.reach_penalty=0.1", "no learned rate to penalise"),
        ("model.qdecay.floor=1 model.qdecay.cutoff=4", "lets no decay be cut off"),
    ],
)
def test_what_would_do_nothing_is_refused(keys, error):
    with pytest.raises(UserError, match=error):
        check_config(load_config("tiny", keys.split()))

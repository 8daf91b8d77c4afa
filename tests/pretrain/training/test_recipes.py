"""Mixes, milestones, and runs that start from another."""

import json
import re
import shutil

import pytest
import torch
from tokenizers import Tokenizer, models

from data_prep.prepare import prepare
from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.checkpoint.format import Checkpoint
from pretrain.checkpoint.paths import checkpoint_paths
from pretrain.data.batches import pack
from pretrain.data.windows import Windows
from pretrain.errors import UserError
from pretrain.hf.loading import load_model
from pretrain.runs.metrics import read_metrics
from pretrain.training.preflight import preflight
from tests.pretrain.small_runs import (
    assert_same_curve,
    assert_same_state,
    in_layout,
    metrics_of,
    small_config,
)

STABLE = ("train.schedule=wsd", "train.warmup=0", "train.cooldown=0")
MILESTONES = ("checkpoint.every=1", "checkpoint.milestone_every=2")


@pytest.fixture(scope="module")
def parents(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parents")
    runs = {
        "rope": ["train.steps=7", *MILESTONES, "checkpoint.milestone_weights_only=true"],
        "fox": ["train.steps=4", *MILESTONES, "checkpoint.keep=1"],
        "alibi": [],
    }
    in_layout(
        metrics_of,
        [
            small_config(data, folder / name, f"model.encoding={name}", *STABLE, *keys)
            for name, keys in runs.items()
        ],
    )
    return folder


def test_the_newest_checkpoints_and_the_milestones_are_kept(parents):
    def kept(name):
        return {
            x.step: x.has_optimizer_state for x in map(Checkpoint, checkpoint_paths(parents / name))
        }

    assert kept("rope") == {2: False, 4: False, 6: True, 7: True}
    assert kept("fox") == {2: True, 4: True}
    assert not list(checkpoint_paths(parents / "rope")[0].glob("moments*"))


def test_a_branch_with_the_optimizer_goes_on_as_its_parent_did(data, parents, tmp_path):
    keys = [f"init_from={parents / 'fox'}", "init.step=2", "train.steps=2", *STABLE]
    kept, fresh, rewound = in_layout(
        metrics_of,
        [
            small_config(data, tmp_path / "kept", *keys, "init.optimizer=true"),
            small_config(data, tmp_path / "fresh", *keys),
            small_config(data, tmp_path / "rewound", *keys, "init.data_position=false"),
        ],
    )
    parent = read_metrics(parents / "fox")
    assert [row["loss"] for row in kept] == [row["loss"] for row in parent[2:]]
    assert fresh[0]["loss"] == kept[0]["loss"]
    assert fresh[1]["loss"] != kept[1]["loss"]
    assert rewound[0]["context"] == parent[0]["context"] != kept[0]["context"]


@pytest.mark.parametrize(
    ("parent", "encoding"),
    [
        ("rope", "rope+gape"),
        ("alibi", "alibi+qdecay"),
        ("fox", "fox+qdecay"),
        ("fox", "nope+fox+qdecay"),
        ("rope", "rope+qdecay"),
    ],
)
def test_an_added_gate_starts_where_the_parent_was(data, parents, tmp_path, parent, encoding):
    keys = [f"init_from={parents / parent}", f"model.encoding={encoding}", "init.optimizer=true"]
    (rows,) = in_layout(metrics_of, [small_config(data, tmp_path, *keys, "train.lr=0")])
    before = read_metrics(parents / parent)[-1]["validation_loss"]
    assert rows[-1]["validation_loss"] == pytest.approx(before, abs=1e-4)


def test_best_fit_is_the_same_in_a_ring_and_after_a_resume(data, parents, tmp_path):
    keys = [f"init_from={parents / 'alibi'}", "data.packing=best_fit", "data.min_length=60"]
    keys += ["train.seq_len=320", "data.allow_repeats=true"]
    whole, first, second = (
        small_config(data, tmp_path / name, *keys, *more)
        for name, more in (("whole", []), ("broken", ["train.stop_after=1"]), ("broken", []))
    )
    expected, _, resumed = in_layout(metrics_of, [whole, first, second])
    assert_same_curve(resumed, expected, limit=0)
    ring = small_config(data, tmp_path / "ring", *keys, "parallel.context=2")
    assert_same_curve(in_layout(metrics_of, [ring])[0], expected)

    spec = preflight(whole)
    for row in expected:
        batch = pack([spec.mix.read(n) for n in spec.phase.sequences(row["step"])], 320)
        assert row["padding"] == (batch.targets < 0).double().mean().item() > 0
    with pytest.raises(UserError, match=r"data\.packing was best_fit and is concatenate"):
        preflight(small_config(data, whole.run_dir, *keys, "data.packing=concatenate"))


def test_a_longer_context_sees_new_data_and_resumes_without_its_parent(data, parents, tmp_path):
    parent = shutil.copytree(parents / "rope", tmp_path / "parent")
    keys = [f"init_from={parent}", "train.seq_len=320", "train.global_batch=2", "train.steps=2"]
    keys += ["model.rope.scaling=yarn", "model.rope.factor=2", "model.rope.original_length=160"]
    whole = small_config(data, tmp_path / "whole", *keys)

    def seen(config):
        windows, count = preflight(config).mix.windows[0], config.train.global_batch
        ranges = (x for n in range(config.train.steps * count) for x in windows.ranges(n))
        return {token for start, stop in ranges for token in range(start, stop)}

    earlier = seen(small_config(data, tmp_path / "unused", "train.steps=7"))
    assert (len(earlier), len(seen(whole)), len(earlier & seen(whole))) == (4480, 1280, 0)

    first = small_config(data, tmp_path / "broken", *keys, "train.stop_after=1")
    expected, _ = in_layout(metrics_of, [whole, first])
    shutil.rmtree(parent)
    (found,) = in_layout(metrics_of, [small_config(data, tmp_path / "broken", *keys)])
    assert_same_curve(found, expected, limit=0)
    assert_same_state(tmp_path / "whole", tmp_path / "broken")
    assert latest_checkpoint(whole.run_dir).architecture.encoding == "rope"


def test_training_only_the_gates(data, parents, tmp_path):
    keys = [f"init_from={parents / 'rope'}", "model.encoding=rope+gape", "train.only_gates=true"]
    keys += ["model.gape.strength=5", "train.steps=4"]
    (expected,) = in_layout(metrics_of, [small_config(data, tmp_path / "one", *keys)])
    layouts = ["parallel.data=2", "parallel.pipeline=2", "parallel.context=2 parallel.zero=3"]
    layouts += ["parallel.tensor=2 train.recompute=true"]
    runs = [
        small_config(data, tmp_path / "many", *keys, *layout.split(), f"train.stop_after={step}")
        for step, layout in enumerate(layouts, 1)
    ]
    assert_same_curve(in_layout(metrics_of, runs)[-1], expected)

    before, after = latest_checkpoint(parents / "rope"), latest_checkpoint(tmp_path / "many")
    assert all(torch.equal(before.read(name), after.read(name)) for name in before.names())
    gates = set(after.names()) - set(before.names())
    assert set(after.names("exp_avg")) == gates
    assert all(after.read(name, "exp_avg").any() for name in gates)


def test_gates_have_a_learning_rate_and_a_decay_of_their_own(data, parents, tmp_path):
    keys = [f"init_from={parents / 'fox'}", "train.steps=1", *STABLE]
    variants = {"plain": [], "fast": ["train.gate_lr_multiplier=3"]}
    variants["decayed"] = ["train.gate_weight_decay=10"]
    in_layout(
        metrics_of, [small_config(data, tmp_path / x, *keys, *y) for x, y in variants.items()]
    )
    start = latest_checkpoint(parents / "fox")
    for name in start.names():
        plain, fast, decayed = (
            latest_checkpoint(tmp_path / x).read(name) - start.read(name) for x in variants
        )
        gate = ".encoding." in name
        torch.testing.assert_close(fast, plain * (3 if gate else 1))
        torch.testing.assert_close(decayed, plain - gate * 1e-2 * 10 * start.read(name))


def prepared(folder, texts, **options):
    folder.with_suffix(".jsonl").write_text("\n".join(json.dumps({"text": x}) for x in texts))
    prepare([folder.with_suffix(".jsonl")], folder, workers=1, **options)
    return folder


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("model.width=96", "model.width was 48 and is 96"),
        ("model.encoding=rope", "has no place for model.layers.0.self_attn.encoding.forget"),
        ("init.step=3", "has not kept step 3; choose one of 2, 4"),
        ("init_from={parents}/rope init.step=2 init.optimizer=true", "has weights only"),
        ("data.path={other}", "was made by another tokenizer"),
        (
            "init_from=null data.path=null data.sources.a.path={data} data.sources.b.path={other}",
            "was made by another tokenizer",
        ),
        ("run_dir={parents}/fox data.path={other}", "data.path holds other data"),
    ],
)
def test_what_does_not_fit_is_refused(data, parents, tmp_path, keys, message):
    """The other tokenizer has as many tokens as the model's, and the same special one."""
    vocabulary = {chr(256 + n): n for n in range(256)} | {"<|endoftext|>": 256}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    other = prepared(tmp_path / "other", ["āĂă" * 9], tokenizer=f"{tmp_path}/tokenizer.json")
    keys = keys.format(parents=parents, other=other, data=data).split()
    with pytest.raises(UserError, match=re.escape(message)):
        preflight(small_config(data, tmp_path / "run", f"init_from={parents}/fox", *keys))


def test_a_mix_reports_each_sources_context_and_loss_and_each_gate(data, tmp_path):
    """Four ranks on single shards, against the exported model on one document at a time."""
    texts = [f"{n} {'long ' * (n % 2 * 70)}" for n in range(40)]
    books = prepared(tmp_path / "books", texts, validation_share=0.3)
    keys = [f"data.sources.web.path={data}", f"data.sources.books.path={books}"]
    keys += ["data.sources.web.weight=3", "data.sources.books.min_length=200"]
    keys += ["parallel.data=2", "parallel.tensor=2", "model.encoding=rope+gape", "train.lr=0"]
    config = small_config(None, tmp_path / "run", *keys, "validation.sequences=99", "train.steps=1")
    ((row,),) = in_layout(metrics_of, [config])
    spec, model = preflight(config), load_model(str(config.run_dir))[0].cpu()

    def documents(windows):
        for tokens, targets, docs, *_ in zip(*pack(windows, 160), strict=True):
            for doc in docs[targets >= 0].unique():
                own = (docs == doc) & (targets >= 0)
                yield tokens[own][None], targets[own]

    losses = {}
    for source in spec.sources:
        windows = Windows(source.dataset, "validation", 160, 0, source.min_length)
        pairs = list(documents([windows.read(n) for n in range(windows.count)]))
        logits = torch.cat([model(tokens).logits[0] for tokens, _ in pairs])
        loss = torch.nn.functional.cross_entropy(logits, torch.cat([x for _, x in pairs]))
        losses[source.name] = loss.item()
        assert row[f"validation_loss/{source.name}"] == pytest.approx(loss.item(), abs=1e-5)
    assert row["validation_loss"] == pytest.approx((3 * losses["web"] + losses["books"]) / 4)

    for index, name in enumerate(["books", "web"]):
        own = [spec.mix.read(n) for n in range(4) if spec.mix.locate(n)[0] == index]
        context = [n + 1 for _, targets in documents(own) for n in range(len(targets))]
        assert len(own) == {"books": 1, "web": 3}[name]
        assert row[f"context/{name}"] == pytest.approx(sum(context) / len(context))

    encoding, outputs = model.model.layers[1].self_attn.encoding, {"gate": [], "landmark": []}
    for name, found in outputs.items():
        getattr(encoding, name).register_forward_hook(lambda *x, y=found: y.append(x[2][0]))
    for tokens, _ in documents([spec.mix.read(n) for n in range(4)]):
        model(tokens)
    gates = torch.nn.functional.softplus(torch.cat(outputs["gate"], 1)).mean(1).tolist()
    landmarks = (torch.cat(outputs["landmark"], 1).sigmoid() > 0.9).double().mean(1).tolist()
    assert [row[f"gates/layer_1/head_{n}/mean"] for n in range(4)] == pytest.approx(gates, rel=1e-5)
    assert [row[f"gates/layer_1/head_{n}/landmarks"] for n in range(2)] == pytest.approx(landmarks)
    assert any(landmarks)

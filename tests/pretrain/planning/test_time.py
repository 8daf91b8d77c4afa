"""`plan`'s estimate of time: its arithmetic, and its pairs and contexts against real runs."""

import json
import statistics

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrain.cli.main import main
from pretrain.model.counters import imbalance
from pretrain.planning.contexts import Contexts
from pretrain.planning.pairs import Pairs, measured_share
from pretrain.planning.plan import make_plan
from pretrain.planning.rates import Rates
from pretrain.planning.traffic import traffic
from pretrain.runs.loading import load_config
from tests.pretrain.small_runs import in_layout, metrics_of, small_config

RATES = Rates(weights=4e14, decay=2e14, dense=5e14, packed=2e14, inside=1e11, between=1e10)
SPLIT_HEADS = "parallel.data=4 parallel.tensor=4 parallel.context=4 parallel.zero=1"


def estimate(preset, keys, share=None):
    config = load_config(preset, keys.split())
    plan = make_plan(config)
    return plan, plan.estimator(RATES, share).assess(plan.config).time


def test_a_dense_step_takes_its_flops_and_its_bytes():
    keys = f"{SPLIT_HEADS} model.encoding=rope parallel.context_method=all_gather"
    plan, time = estimate("64k-64xh100", keys)
    tokens, sent = 64 * 65_536 / 64, traffic(plan.model, plan.config)
    weights = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14_336) + 50_257 * 4096
    expected = {
        "weights": 6 * weights * tokens / 4e14,
        "attention": 12 * 128 * 32 * 32 * tokens * 65_536 / 2 / 5e14,
        "tensor": sent.tensor / 1e11,
        "context": sent.context / 2e10,  # two of a group's ranks share a node
        "zero": sent.zero / 2e10,
    }
    assert time._asdict() == pytest.approx(
        {"imbalance": 0, "pipeline": 0, "host": 0, "idle": 0} | expected, rel=1e-3, abs=1e-9
    )


def test_a_pipeline_waits_to_fill_and_recompute_adds_a_forward_pass():
    keys = "model.encoding=rope parallel.data=1 parallel.pipeline=4 train.micro_batch=32"
    plain, again = (estimate("8b", f"{keys} train.recompute={x}")[1] for x in ("false", "true"))
    assert plain.idle / (plain.total - plain.zero) == pytest.approx(3 / (32 + 3))
    assert again.attention / plain.attention == pytest.approx(4 / 3)
    assert 1.25 < again.weights / plain.weights < 4 / 3  # the output layer does not run again


def test_a_step_is_no_faster_than_the_host_issues_it():
    time = estimate("125m", "train.micro_batch=1")[1]
    assert time.host > 0 and time.total == pytest.approx(128 * 12 / RATES.host)


def test_packed_rows_and_windows_get_the_slower_stock_kernel():
    plan = make_plan(load_config("125m", ["model.encoding=rope"]))
    whole, halves = np.arange(1, 4097), np.tile(np.arange(1, 2049), 2)

    def seconds(*rows):
        estimator = plan._replace(contexts=Contexts(np.stack(rows), 0, {})).estimator(RATES)
        return estimator.assess(plan.config).time.attention

    assert seconds(halves) / seconds(whole) == pytest.approx(5 / 2 / 2, rel=1e-2)
    assert seconds(whole, halves) == pytest.approx((seconds(whole) + seconds(halves)) / 2)
    windowed = estimate("125m", "model.encoding=rope model.layer_windows=[4096]")[1]
    assert windowed.attention / seconds(whole) == pytest.approx(5 / 2)


def test_gates_are_taken_as_trained_with_or_without_the_penalty():
    def share(keys):
        return make_plan(load_config("64k-8xh100", keys.split())).estimator(RATES).pairs.share

    penalty = "train.reach_penalty=0.3 train.reach_penalty_start="
    plain, penalised, half = map(share, ("", f"{penalty}0", f"{penalty}0.5"))
    # The `recall` preset's seeds keep 20% to 31% at 64K with no penalty, and up to 8.8% with it.
    assert 0.20 < plain < 0.31 and share("model.encoding=alibi") < penalised < 0.1
    assert half == pytest.approx((plain + penalised) / 2, rel=0.01)


def test_pruning_uncovers_the_rings_transfers():
    dense, pruned = (estimate("64k-8xh100", f"model.encoding={x}")[1] for x in ("rope", "alibi"))
    assert dense.context == 0 < pruned.context
    assert estimate("64k-8xh100", "model.encoding=alibi", share=1.0)[1].context == 0


@pytest.mark.parametrize(
    ("preset", "keys"),
    [("64k-64xh100", SPLIT_HEADS), ("64k-8xh100", "parallel.context_method=all_to_all")],
)
def test_the_presets_ranks_are_balanced(preset, keys):
    keys += " model.encoding=alibi"  # queries with no decay would hide the slopes' part
    balanced, standard = (
        estimate(preset, f"{keys} {order}")[1] for order in ("", "model.slope_order=standard")
    )
    assert balanced.imbalance / balanced.attention < 0.25
    assert standard.imbalance / standard.attention > 1.5


@settings(max_examples=20)
@given(
    cuts=st.sets(st.integers(1, 255), max_size=6),
    window=st.sampled_from([0, 1, 40, 200]),
    ranks=st.sampled_from([1, 2, 4]),
)
def test_pairs_are_those_of_the_mask(cuts, window, ranks):
    keys = ["model.encoding=rope", f"model.layer_windows=[{window}]", f"parallel.context={ranks}"]
    config = load_config("tiny", keys)
    index, doc = np.arange(256), np.searchsorted(sorted(cuts), np.arange(256), "right")
    visible = (doc[:, None] == doc) & (index[:, None] >= index)
    contexts = Contexts(visible.sum(1)[None], 0, {})
    counts = (visible & (index[:, None] - index < (window or 256))).sum(1)
    chunks = counts.reshape(2 * ranks, -1).sum(1)
    by_rank = [chunks[rank] + chunks[-1 - rank] for rank in range(ranks)]

    pairs = Pairs(make_plan(config).model, config, contexts)
    (found,) = pairs.in_layout(config)
    assert pairs.share == pytest.approx(counts.sum() / (256 * 257 / 2))
    assert found.busiest / found.mean == pytest.approx(max(by_rank) / np.mean(by_rank))


def test_imbalance_is_summed_over_layers_and_groups():
    pairs = torch.tensor([[[[1.0, 6], [3, 2]]], [[[2, 2], [2, 2]]]])  # 2 replicas, 2 tensor ranks
    assert imbalance(pairs) == {"imbalance/tensor": pytest.approx((3 + 6 + 2 + 2) / 10)}


def test_the_plan_takes_a_runs_contexts_and_pairs(data, tmp_path, capsys):
    config = small_config(data, tmp_path, "train.steps=2")
    (rows,) = in_layout(metrics_of, [config])
    plan = make_plan(config)
    assert plan.contexts.mean == pytest.approx(statistics.mean(x["context"] for x in rows), 0.01)
    share = statistics.mean(row[f"pairs/layer_{n}"] for row in rows for n in range(2))
    assert plan.estimator(RATES, measured_share(tmp_path, config)).pairs.share == pytest.approx(
        share
    )

    line = ["plan", f"{tmp_path}/config.yaml", f"--pairs={tmp_path}"]
    assert main(line) == 0
    assert f"computes {share:.1%} of" in capsys.readouterr().out
    assert main([*line, "train.seq_len=320"]) == 2
    assert "has train.seq_len=160" in capsys.readouterr().err
    assert main([*line, "model.encoding=rope"]) == 2
    assert "does not hold for rope" in capsys.readouterr().err


def test_short_documents_in_a_long_window_get_a_warning(data, capsys):
    for length, warns in ((256, False), (65_536, True)):
        assert main(["plan", "tiny", f"data.path={data}", f"train.seq_len={length}"]) == 0
        output = capsys.readouterr().out
        assert "Mean context: " in output and ("short documents" in output) == warns


def check_with(**sections):
    sections = {name.replace("step", "train_1.3b"): {"rows": x} for name, x in sections.items()}
    return json.dumps({"format_version": 1, "small": False, "sections": sections})


def test_measured_rates_replace_assumed_ones(tmp_path, capsys):
    def seconds(*flags):
        assert main(["plan", "125m", *flags]) == 0
        output = capsys.readouterr().out
        return float(output.split("Time (estimate): ")[1].split()[0]), output

    race = {"computed_tflops": 150, "sdpa_ms": None}
    (tmp_path / "results.json").write_text(
        check_with(
            step=[race | {"computed_tflops": 225}], attention=[race, race | {"workload": "packed"}]
        )
    )
    slower, output = seconds(f"--gpu-check={tmp_path}")
    assert slower == pytest.approx(2 * seconds()[0], rel=0.01)
    assert "225 for weights (measured)" in output and "without (assumed)" in output
    assert "150 for that on packed rows (measured)" in output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("[1, 2", "is not a GPU check's results"),
        (check_with(attention=[{"sdpa_ms": "fast"}]), "is not a GPU check's results"),
        (check_with(attention=[]), "has no rates"),
        ('{"format_version": 2}', "is not of format version 1"),
    ],
)
def test_other_files_are_no_gpu_check(tmp_path, capsys, text, message):
    if text:
        (tmp_path / "results.json").write_text(text)
    assert main(["plan", "tiny", f"--gpu-check={tmp_path}"]) == 2
    assert message in capsys.readouterr().err

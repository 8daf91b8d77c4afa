"""tools/gpu_check.py: all of it with --small, and its verdicts on planted faults."""

import importlib
import json
import math
import multiprocessing
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from decay_attention.triton import tuning as triton_tuning
from pretrain.planning.rates import read_gpu_check

ROOT = Path(__file__).parents[2]
TOOL = [sys.executable, ROOT / "tools" / "gpu_check.py"]


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module


@pytest.fixture
def run(tool, tmp_path):
    return tool("gpu_checks.runner").Run(tmp_path, tmp_path, True, tmp_path / "journal", math.inf)


def rows_of(run):
    return [json.loads(line)["row"] for line in run.journal.read_text().splitlines()]


def test_a_small_check_runs_every_section(tool, tmp_path, monkeypatch):
    out = tmp_path / "out"
    done = subprocess.run([*TOOL, "--small", "--out", out], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr + (out / "log.txt").read_bytes()
    files = sorted(path.name for path in out.iterdir())
    assert files == ["log.txt", "results.json", "summary.md", "triton_tiles.json"]
    results = json.loads((out / "results.json").read_bytes())
    assert (results["format_version"], results["small"]) == (1, True)
    sections = results["sections"]
    expected = {x.name: "passed" for x in tool("gpu_check").SECTIONS} | {"sanitizer": "skipped"}
    assert {name: x["status"] for name, x in sections.items()} == expected
    rows = {name: x["rows"] for name, x in sections.items()}

    assert [x["note"] for x in rows["compile"]] == [""] * 5
    assert [x["backend"] for x in rows["kernels"]] == ["triton", "triton", "triton", "cpu"]
    # Rounding to bfloat16 alone is above the lower bound, so float64 was not compared with itself.
    assert all(1e-3 < x["error"] < 2e-2 and x["same_bits"] for x in rows["kernels"])
    assert 1e-3 < rows["tuning"][1]["error"] < 2e-2 and rows["tuning"][1]["speed_up"] > 0
    tiles = [sections[name]["tiles"] for name in ("kernels", "attention")]
    assert tiles == ["stored", "triton_tiles.json"]
    monkeypatch.setenv(triton_tuning.VARIABLE, str(out / "triton_tiles.json"))
    assert "sm90/d64/rate" in triton_tuning.table()

    assert all(1e-3 < x["error"] < 2e-2 and x["ours_ms"] > 0 for x in rows["decoding"])
    assert [x["keys_read"] < 1 for x in rows["decoding"]] == [False, True]

    rates, small = read_gpu_check(out)
    race, packed, *_ = rows["attention"]
    assert (race["workload"], rates["packed"]) == ("recall", 1e12 * packed["computed_tflops"])
    assert 1 / 3 <= packed["pairs"] < 1  # three documents in a row
    assert small and rates["weights"] == 1e12 * rows["train_1.3b"][0]["computed_tflops"]
    assert rates["decay"] / rates["dense"] == pytest.approx(
        race["faster_than_dense"] * race["pairs"]
    )

    timing, curve = rows["train_1.3b"]
    assert (timing["backend"], timing["batch"], timing["micro_batches"]) == ("triton", 2, 2)
    assert curve["losses"][0] == pytest.approx(math.log(512), abs=0.3)
    assert curve["losses"][-1] < curve["losses"][0] - 0.5
    assert rows["compile_parts"][0]["compile"] is True
    assert rows["keep_attention"][0]["recompute"] == "keep_attention"
    for name in ("compile_parts", "keep_attention"):
        assert rows[name][1]["losses"] == pytest.approx(curve["losses"], rel=1e-2)
    *_, resume, export = rows["train_125m"]
    assert (resume["resumed_from_step"], resume["loss_difference"]) == (2, 0)
    assert export["exported_step"] == 4 and 0 < export["logits_error"] < export["limit"]
    named = {(x["of"], x.get("name")) for x in rows["profile"]}
    assert {(of, "decay_attention::backward") for of in ("attention", "step")} <= named

    dense, flex, llama = (target["measured"] for target in results["targets"])
    assert dense == pytest.approx(rows["attention"][0]["sdpa_ms"] / rows["attention"][0]["ours_ms"])
    assert flex is None  # it has no backward pass on a CPU
    assert llama == pytest.approx(rows["llama"][0]["step_seconds"] / timing["step_seconds"])
    summary = (out / "summary.md").read_text()
    assert all(f"## {name}\n" in summary for name in rows if rows[name])


FAULTY_SECTIONS = """
import os, subprocess, time

def aborts(run):
    run.report(before="the crash")
    os.kill(os.getpid(), 9)

def raises(run):
    raise ValueError("no such\\nkernel")

def finds_a_fault(run):
    run.report(error=float("nan"), ok=False)

def hangs(run):
    run.report(child=subprocess.Popen(["sleep", "600"]).pid)
    os.mkdir(run.out / "hanging") or time.sleep(600)

def works(run):
    run.report(seen=(run.out / "summary.md").read_text())
"""


def test_a_crashed_or_overdue_section_loses_only_itself(tool, tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY_SECTIONS)
    monkeypatch.syspath_prepend(tmp_path)
    runner, report = tool("gpu_checks.runner"), tool("gpu_checks.report").Report(tmp_path, True)
    # The first deadline passes once that section hangs, however slow this machine is.
    clock = SimpleNamespace(monotonic=lambda: 61 * (tmp_path / "hanging").exists())
    monkeypatch.setattr(runner, "time", clock)
    faults = ("hangs", "aborts", "raises", "finds_a_fault")
    sections = [
        *(runner.Section(name, f"faulty:{name}", 60) for name in faults),
        runner.Section("lacks_a_library", "no_such_library:run", 60),
        runner.Section("works", "faulty:works", 60),
    ]
    runner.run_sections(sections, report, tmp_path, multiprocessing.get_context("spawn"))

    found = json.loads((tmp_path / "results.json").read_bytes())["sections"]
    statuses = [x["status"] for x in found.values()]
    assert statuses == ["overdue", "crashed", "crashed", "failed", "crashed", "passed"]
    assert not report.is_sound()
    assert found["aborts"]["rows"] == [{"before": "the crash"}]
    assert found["raises"]["note"] == "ValueError: no such kernel"
    assert found["finds_a_fault"]["rows"] == [{"error": None, "ok": False}]
    assert "no_such_library" in found["lacks_a_library"]["note"]
    assert "the crash" in found["works"]["rows"][0]["seen"]  # it was written as it went
    assert " in hangs\n" in (tmp_path / "log.txt").read_text()  # its stack
    child = json.loads((tmp_path / "hangs.jsonl").read_bytes())["row"]["child"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def plant(monkeypatch, change):
    """`change` alters the gradient of k that the Triton backend gives for a block."""
    from decay_attention.triton import backend as triton_backend

    backward = triton_backend.backward

    def faulty(block, *arguments):
        gradients = backward(block, *arguments)
        change(block, gradients.k)
        return gradients

    monkeypatch.setattr(triton_backend, "backward", faulty)


def jitter(gradient):
    gradient.mul_(1 + 8e-3 * torch.rand_like(gradient, dtype=torch.float32))


@pytest.mark.parametrize(
    ("change", "right", "repeats"),
    [
        (lambda block, k: block.causal or k.mul_(0.9), False, True),  # in the hops alone
        (lambda block, k: k[0, 0, 0, 0].fill_(math.nan), False, False),
        (lambda block, k: jitter(k), True, False),
    ],
)
def test_a_faulty_kernel_fails_the_check(tool, run, monkeypatch, change, right, repeats):
    kernels = tool("gpu_checks.kernels")
    case = kernels.Case("qdecay", 16, 16, heads=1, kv_heads=1, ring=2)
    monkeypatch.setattr(kernels, "cases", lambda _: [case])
    plant(monkeypatch, change)
    kernels.check(run)
    (row,) = rows_of(run)
    assert (row["error"] <= row["limit"], row["same_bits"], row["ok"]) == (right, repeats, False)


def test_tuning_keeps_only_what_is_right_and_repeats_and_fits_and_is_faster(tool, run, monkeypatch):
    tuning, current = tool("gpu_checks.tuning"), triton_tuning.table()["sm90/d64/rate"]
    launches = [triton_tuning.Launch(64, 32, 4, stages) for stages in range(1, 6)]
    wrong, erratic, spilling, slow, good = launches
    faults = {wrong: lambda k: k.mul_(0.9), erratic: jitter}
    times = {current.forward: 1.0, slow: 0.99, good: 0.8}

    def launch_in_use():
        return triton_tuning.tuning_for(None).forward

    plant(monkeypatch, lambda _, k: faults.get(launch_in_use(), id)(k))
    monkeypatch.setattr(tuning, "seconds", lambda _: times.get(launch_in_use(), 0.1))
    case = tuning.Case("qdecay", 16, 40, heads=1, kv_heads=1)
    entry = tuning.Entry("name", 90, [case], case, current, [("forward", x) for x in launches])
    reports = ["spills registers" * (x == spilling) for x in launches]
    compiled = (SimpleNamespace(wait=id, ready=lambda: True, get=x.__str__) for x in reports)

    assert tuning.choose(run, entry, compiled) == current._replace(forward=good)
    assert [row["verdict"] for row in rows_of(run)] == [
        *("differs from float64", "gives other bits the second time", "spills registers"),
        *("no faster", "faster", "kept"),
    ]


def test_the_targets_are_judged_on_all_of_their_measurements(tool):
    def verdicts(dense, flex, llama):
        attention = [{"workload": "recall", "tolerance": 1e-5, "faster_than_dense": dense}]
        attention += [{"workload": "packed"}]
        attention += [{"workload": "qdecay", "tolerance": 0, "faster_than_flex": x} for x in flex]
        steps = {"train_1.3b": [{"step_seconds": 0.2}], "llama": [{"step_seconds": llama}]}
        targets = tool("gpu_checks.targets").judge({"attention": attention} | steps)
        return [target["verdict"] for target in targets]

    assert verdicts(6.1, [1.4, 2, 9], 0.21) == ["met"] * 3
    assert verdicts(5.9, [1.2, 2, 9], 0.19) == ["missed"] * 3
    assert verdicts(None, [2, 2], None) == ["not measured"] * 3


def test_the_deadlines_add_up_to_under_eight_minutes(tool):
    assert sum(section.seconds for section in tool("gpu_check").SECTIONS) < 8 * 60


def test_the_full_size_runs_have_gpt_2s_vocabulary_and_no_padding(tool, run):
    from pretrain.training.preflight import preflight

    presets, run = tool("gpu_checks.presets"), run._replace(small=False)
    job = preflight(presets.config_of(run, "1.3b", presets.data_of(run, packed=False)))
    assert (job.architecture.vocab_size, job.architecture.layers) == (50_257, 24)
    count = job.config.train.steps * job.config.train.global_batch
    assert [len(job.mix.read(n).tokens) for n in range(count)] == [4096] * count
    assert job.config.micro_batches == 8


def test_the_trained_workload_has_the_measured_rates(tool):
    heads = json.loads((ROOT / "tools/recall_rates.json").read_bytes())
    inputs = tool("attention_workloads").workload("recall", 65_536, 8, 1, torch.float32, "cpu")
    for head, rates in zip(heads, inputs["rate"][0].detach(), strict=True):
        assert (rates == 0).float().mean() == pytest.approx(head["off"], abs=0.01)
        assert rates[rates > 0].mean() == pytest.approx(sum(head["quantiles"]) / 20, rel=0.02)


def test_the_wheels_are_the_tested_versions():
    def pins(path):
        return dict(re.findall(r"^([\w.-]+)==(\S+)", path.read_text(), re.MULTILINE))

    carried, tested = (
        pins(ROOT / "tools/gpu_checks/requirements.txt"),
        pins(ROOT / "constraints.txt"),
    )
    assert {"deepspeed", "megatron-core"} <= (both := carried.keys() & tested.keys())
    assert {name: carried[name] for name in both} == {name: tested[name] for name in both}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "new"], "torch sees no GPU"),
        (["--small", "--out", "."], "is not empty"),
        (["--small", "--out", "file"], "File exists"),
        (["--small", "--out", "new", "--deadline-factor", "nan"], "above 0"),
    ],
)
def test_bad_input_gets_one_error(tmp_path, arguments, message):
    (tmp_path / "file").touch()
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([*TOOL, *arguments], cwd=tmp_path, env=hidden, capture_output=True)
    assert done.returncode == 2 and message in done.stderr.decode().splitlines()[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["file"]

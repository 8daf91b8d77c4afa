"""The wheel, installed away from the checkout, runs the demo."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pretrain


def test_the_wheel_runs_the_demo(tmp_path):
    checkout, site = Path(__file__).parents[1], tmp_path / "site"
    python = [sys.executable, "-m"]
    subprocess.run(
        [*python, "build", "--wheel", "--no-isolation", "-o", tmp_path, checkout], check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run(
        [*python, "pip", "install", "--no-deps", "--no-index", "--target", site, wheel], check=True
    )
    packages = {path.parent.name for path in site.glob("*/__init__.py")}
    assert packages == {"pretrain", "data_prep", "decay_attention", "slurm_helpers"}
    assert wheel.name.startswith(f"decay_pretrain-{pretrain.__version__}-")

    demo = subprocess.run(
        [site / "bin" / "pretrain", "demo", "train.steps=60", "evaluation.samples=1"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert demo.returncode == 0, demo.stderr
    assert "attention backend cpu" in demo.stderr
    loss, entropy = map(float, re.findall(r"(?:loss|entropy) is (\d+\.\d+)", demo.stdout))
    assert loss < entropy
    assert "warning" not in demo.stderr.lower()
    out = tmp_path / "runs" / "demo"
    assert (out / "run" / "export-60" / "model.safetensors").exists()
    report = (out / "report.html").read_text()
    assert "Paired differences from rope" in report

    table = [re.split(" {2,}", line) for line in demo.stdout.splitlines() if "  " in line]
    header, recall, dense, yarn, perplexity, _, _, pairs = (line[-3:] for line in table[:8])
    assert header == ["128", "2,048", "65,536"]
    assert "-" not in [*dense, *yarn]
    files = out.glob("run/evaluation-60-*/samples.jsonl")
    samples = [json.loads(line) for file in files for line in file.read_text().splitlines()]

    def mean(task, length, key="score"):
        return np.mean([x[key] for x in samples if (x["task"], x["length"]) == (task, length)])

    assert recall == [f"{mean('lookup', int(n.replace(',', ''))):.0f}" for n in header]
    assert float(perplexity[1]) == pytest.approx(np.exp(mean("perplexity", 2048)), rel=0.005)
    assert "lookup at 64K" in report

    def cost(run):
        rows = map(json.loads, (out / run / "evaluations.jsonl").read_text().splitlines())
        far = (x for x in rows if (x["task"], x["length"]) == ("lookup", 65536))
        return next(x["cost"] for x in far if not x["rope_scaling"])

    share = 100 * mean("lookup:inside", 65536, "pairs")
    assert pairs[-1] == f"{share:.{int(share < 10)}f}"
    speed_up = cost("baseline")["seconds"] / cost("run")["seconds"]
    assert f"a speed-up of {speed_up:.1f}×" in demo.stdout
    assert (site / "pretrain" / "configs" / "sites" / "gpu.yaml").exists()

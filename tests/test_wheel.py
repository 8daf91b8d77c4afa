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
        [site / "bin" / "pretrain", "demo", "train.steps=60", "evaluation.samples=2"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert demo.returncode == 0, demo.stderr
    assert "context 2" in demo.stderr
    assert "attention backend cpu" in demo.stderr
    loss, entropy = map(float, re.findall(r"(?:loss|entropy) is (\d+\.\d+)", demo.stdout))
    assert loss < entropy
    assert "warning" not in demo.stderr.lower()
    out = tmp_path / "runs" / "demo"
    assert (out / "run" / "export-60" / "model.safetensors").exists()
    report = (out / "report.html").read_text()
    assert "Paired differences from rope" in report

    table = [re.split(" {2,}", line) for line in demo.stdout.splitlines() if "  " in line]
    header, recall, dense, yarn, perplexity, _, _, pairs = (line[-5:] for line in table[:8])
    assert header == ["128", "512", "2,048", "16,384", "65,536"]
    assert [x == "-" for x in dense] == [x == "-" for x in yarn] == [False] * 4 + [True]
    files = out.glob("run/evaluation-60-*/samples.jsonl")
    samples = [json.loads(line) for file in files for line in file.read_text().splitlines()]

    def mean(task, length, key="score"):
        return np.mean([x[key] for x in samples if (x["task"], x["length"]) == (task, length)])

    assert recall == [f"{mean('facts', int(n.replace(',', ''))):.0f}" for n in header]
    assert float(perplexity[2]) == pytest.approx(np.exp(mean("perplexity", 2048)), rel=0.005)
    assert pairs[-1] == f"{100 * mean('facts:inside', 65536, 'pairs'):.0f}"
    assert all(x in report for x in ("facts at 64K", f"<td>{pairs[-1]}%</td>"))
    assert (site / "pretrain" / "configs" / "sites" / "gpu.yaml").exists()

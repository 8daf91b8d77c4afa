"""The kernels compile for real GPUs, within their limits. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from decay_attention.triton.tuning import Tuning

TOOL = Path(__file__).parents[3] / "tools" / "compile_kernels.py"


def compiled(options):
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, TOOL, "--json", *options.split()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    records = [json.loads(line) for line in done.stdout.splitlines()]
    assert [record for record in records if record["problems"]] == []
    assert done.returncode == 0, done.stderr
    return records


@pytest.mark.parametrize(("architecture", "cores"), [(80, "HMMA"), (90, "HGMMA"), (100, "UTCHMMA")])
def test_bfloat16_uses_tensor_cores_spills_nothing_and_compiles_once(architecture, cores):
    """With every gate on, which needs the most registers. The tool tries the other decays too."""
    records = compiled(f"--architectures {architecture} --decays all --blocks packed")
    assert [x["tensor_cores"] for x in records if x["kernel"] in Tuning._fields] == [cores] * 6
    assert not any(x["spilled_bytes"] or x["recompiled"] for x in records)


def test_a_ring_of_the_main_job_has_lean_inner_loops():
    """A window changes only the tables, and a new one compiles nothing."""
    blocks = "--blocks ring windowed decoding"
    records = compiled(f"--architectures 90 --head-sizes 128 --decays alibi {blocks}")
    instructions = {x["kernel"]: x["instructions"] for x in records}
    assert 5 < instructions["forward"] <= 11.5 and 5 < instructions["forward+"] <= 11.5
    assert 5 < instructions["query_backward"] <= 13 and "decoding" in instructions
    undecayed = {x["kernel"]: x["undecayed"] for x in records}
    assert 5 < undecayed["forward"] <= 8 and 5 < undecayed["forward+"] <= 8
    assert 5 < undecayed["query_backward"] <= 11.5 and 5 < undecayed["key_backward"] <= 15.5


def test_float32_compiles_with_no_decay_and_an_odd_head_size():
    options = "--dtypes float32 --head-sizes 24 --decays none --blocks padded --lengths 512"
    kernels = {x["kernel"] for x in compiled(f"--architectures 90 {options}")}
    assert kernels >= set(Tuning._fields)

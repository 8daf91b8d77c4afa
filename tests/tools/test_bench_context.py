"""tools/bench_context.py, and through it the bytes that decay_attention's README.md states."""

import importlib
import sys

import pytest
import torch

from tests.ranks import on_ranks
from tests.test_docs import ROOT

SIZE, SHARD, HEADS, KV_HEADS, D = 2, 64, 4, 2, 8  # every tensor is then whole 256-byte units


def _rows():
    sys.path.insert(0, str(ROOT / "tools"))
    tool = importlib.import_module("bench_context")
    line = f"--length {SIZE * SHARD} --heads {HEADS} --kv-heads {KV_HEADS} --head-size {D}"
    options = tool.parse([*line.split(), "--rounds=1"], SIZE)
    rows = list(tool.compare(options, "gape", 3, torch.device("cpu")))
    assert all(len(tool._cells(row)) == len(tool.COLUMNS) for row in rows)
    return rows


@pytest.mark.skipif(torch.cuda.is_available(), reason="the bytes are those of float32")
def test_each_method_sends_what_the_docs_say():
    rows, same = on_ranks(SIZE, _rows)
    assert rows == same and all(row["matches_ring"] and min(row["pairs"]) for row in rows)
    gradients = 4 * KV_HEADS * (2 * D + 1)
    keys = gradients + 8 + 8  # with the default clock and doc_ids
    by_keys = (SIZE - 1) * SHARD * (2 * keys + gradients)
    floats = gradients + 4 * HEADS * (2 * D + 1)
    by_heads = (SIZE - 1) * SHARD * ((2 * floats + 4 * HEADS) // SIZE + 8)
    assert {row["method"]: (row["messages"], row["bytes_sent"]) for row in rows} == {
        "ring": ([3] * SIZE, [by_keys] * SIZE),
        "all_gather": ([3] * SIZE, [by_keys] * SIZE),
        "all_to_all": ([4] * SIZE, [by_heads] * SIZE),
    }


@pytest.mark.parametrize("line", ["--ranks 3", "--length 10", "--kv-heads 3", "--window 0"])
def test_bad_input_gets_one_error(line, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    with pytest.raises(SystemExit, match="2"):
        importlib.import_module("bench_context").parse(line.split(), launched=2)

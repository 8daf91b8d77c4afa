"""The table of tile settings, and the kernels under each kind of setting."""

import json
import re

import pytest
import torch

from decay_attention import backends
from decay_attention.arguments import Inputs, causal_block, with_clock
from decay_attention.triton import backend as triton_backend
from decay_attention.triton import tuning as triton_tuning
from decay_attention.triton.tuning import VARIABLE, Launch, Tuning
from tests.kernels.cases import assert_matches, exact, make_inputs, run
from tests.kernels.test_pruning import group_short_blocks

NAME = "sm90/d128/rate"
RETUNED = Tuning(Launch(128, 128, 8, 2, True), Launch(64, 64, 4, 3), Launch(128, 32, 8, 1))


def tuning_on_an_h100(monkeypatch, decay):
    monkeypatch.setattr(backends, "architecture", lambda _: 90)
    x = make_inputs(4, d=128, decay=decay, dtype=torch.bfloat16)
    block = causal_block(with_clock(Inputs._make(map(x.get, Inputs._fields))), 1.0, 1.0)
    return triton_tuning.tuning_for(block)


def test_what_no_gpu_has_timed_is_off(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    entries = triton_tuning.table()
    assert len(entries) == 3 * 2 * 4
    assert not any(x.tma or x.other > 64 for tuning in entries.values() for x in tuning)
    assert all(triton_tuning.candidates(name).keys() == set(Tuning._fields) for name in entries)
    assert Launch(128, 128, 8, 2, True) in triton_tuning.candidates(NAME)["forward"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_retuned_table_changes_its_own_entries_only(monkeypatch, tmp_path, encoding):
    path, before = tmp_path / "tiles.json", tuning_on_an_h100(monkeypatch, "gape")
    triton_tuning.write_table(path, {NAME: RETUNED})
    path.write_text(path.read_text(), encoding=encoding)
    monkeypatch.setenv(VARIABLE, str(path))
    assert tuning_on_an_h100(monkeypatch, "alibi") == RETUNED
    assert tuning_on_an_h100(monkeypatch, "gape") == before


def table_with(name=NAME, version=1, **launches):
    return json.dumps({"version": version, "entries": {name: RETUNED._asdict() | launches}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("{", "line 1"),
        ("[]", "not a table"),
        (table_with(version=2), 'not a table with "version": 1'),
        (table_with("sm90/d96/rate"), "sm90/d96/rate is no entry's name"),
        (table_with("sm80/d64/rate"), "needs sm90"),
        (table_with(backward=[]), "must have just forward"),
        (table_with(forward=[128, 48, 8, 2, False]), f"forward of {NAME} must be"),
        (table_with(forward=[128, 64.0, 8, 2, False]), f"forward of {NAME} must be"),
    ],
)
def test_a_bad_table_is_refused(monkeypatch, tmp_path, text, message):
    path = tmp_path / "tiles.json"
    if text is not None:
        path.write_text(text)
    monkeypatch.setenv(VARIABLE, str(path))
    with pytest.raises(ValueError, match=f"{VARIABLE}={path}: .*{re.escape(message)}.*unset it"):
        triton_tuning.table()


@pytest.mark.parametrize(("d", "descriptors"), [(24, 6), (20, 0)], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("grouped", [False, True])
def test_tma_and_large_tiles_match_float64(monkeypatch, d, descriptors, grouped):
    if torch.cuda.is_available() and backends.architecture(torch.device("cuda")) < 90:
        pytest.skip("TMA needs sm_90")
    if grouped:
        group_short_blocks(monkeypatch)
    made, make = [], triton_backend.TensorDescriptor.from_tensor
    monkeypatch.setattr(
        triton_backend.TensorDescriptor, "from_tensor", lambda *x: made.append(x) or make(*x)
    )
    inputs = make_inputs(421, batch=2, d=d, decay="alibi", documents=1, dtype=torch.float16)
    with triton_tuning.overridden(Tuning(*[Launch(128, 128, 8, 2, True)] * 3)):
        assert_matches(run(inputs, backend="triton"), exact(inputs), 2e-3)
    assert len(made) == descriptors


@pytest.mark.parametrize(
    ("dtype", "logit", "limit"),
    [(torch.float32, 35, 2e-5), (torch.float32, 150, 2e-5), (torch.float16, 8, 2e-3),
     (torch.float16, 20, 2e-3)],
)  # fmt: skip
def test_a_far_key_may_tower_over_the_diagonal(dtype, logit, limit):
    """The forward pass keeps the peak of the diagonal's tiles, unless a weight could overflow."""
    inputs = make_inputs(384, heads=1, decay="alibi", rate=1e-3, dtype=dtype)
    inputs["q"] *= 0.1
    inputs["q"][..., 0], inputs["k"][..., 0] = 4, 0
    inputs["k"][0, 0, 70, 0] = logit
    found, expected = run(inputs, backend="triton"), exact(inputs)
    assert_matches(found, {name: expected[name] for name in ("out", "v")}, limit)
    assert all(x.isfinite().all() for x in found.values())

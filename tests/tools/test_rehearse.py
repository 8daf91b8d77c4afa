"""tools/rehearse.py: the GPU's code path, on the `meta` device."""

import contextlib
import io
import json
import sys
from unittest import mock

import pytest
import torch

from decay_attention.operators import forward_operator
from pretrain.config.encoding_parts import BUILTIN_ENCODINGS
from pretrain.model.builtin_encodings import Constant
from pretrain.planning.plan import make_plan
from pretrain.planning.traffic import sent_by
from pretrain.runs.loading import load_config
from pretrain.training.sizes import pipeline_stages
from tests.pretrain.small_runs import HYBRID, PENALTY, USER_ENCODING, USER_MIXING
from tests.ranks import on_ranks
from tests.test_docs import ROOT

SMALL = "tiny model.layers=1 train.dtype=bfloat16 train.global_batch=2"
RING = f"{SMALL} parallel.context=2 parallel.tensor=2"


def _rehearse(lines, plant):
    torch.distributed.destroy_process_group()
    sys.path.insert(0, str(ROOT / "tools"))
    import rehearse

    results = []
    for line in lines:
        out, errors = io.StringIO(), io.StringIO()
        with plant(), contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
            code = rehearse.main([*line.split(), "--json"])
        counts = json.loads(out.getvalue() or "{}")
        results.append(counts | {"code": code, "stderr": errors.getvalue()})
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    return results


def rehearsed(*lines, plant=contextlib.nullcontext):
    """In a process of its own, since a rehearsal patches torch."""
    return on_ranks(1, _rehearse, lines, plant)[0]


def test_every_encoding_takes_a_gpu_backend_and_reads_nothing_on_the_host():
    names = [*BUILTIN_ENCODINGS, USER_ENCODING]
    lines = [f"{RING} tracking.gates_every=1 model.encoding={name}" for name in names]
    for name, found in zip(names, rehearsed(*lines), strict=True):
        backend = "varlen" if name in ("nope", "rope", "p-rope") else "triton"
        assert found | {"code": 0, "host_reads": 0, "backend": backend} == found, name
        assert found["sends"] == 3  # the keys in each pass, and their gradients


def test_a_hybrid_takes_a_backend_for_each_kind_of_layer():
    keys = [*HYBRID, "model.layers=2", "model.length_scale=reach", "tracking.gates_every=1"]
    (found,) = rehearsed(f"{RING} {' '.join(keys)}")
    assert found | {"code": 0, "host_reads": 0, "backend": "triton+varlen"} == found


def test_mixing_and_the_penalty_read_nothing_on_the_host_and_mixing_is_one_exchange_each_way():
    cases = [("alibi+qdecay", "none"), ("alibi+qdecay", "kv_shift"), ("alibi+qdecay", "conv")]
    cases += [("fox+qdecay", USER_MIXING), ("rope+gape", "kv_shift")]
    keys = f"{RING} {' '.join(PENALTY)}"
    results = rehearsed(*(f"{keys} model.encoding={x} model.local_mixing={y}" for x, y in cases))
    for case, found in zip(cases, results, strict=True):
        assert found | {"code": 0, "host_reads": 0, "backend": "triton"} == found, case
    plain, *mixed = (found["collectives"] for found in results[:3])
    assert mixed == [plain + 2] * 2


def test_other_layouts_send_what_the_plan_says():
    layouts = [
        "parallel.data=1",
        "parallel.tensor=2",
        "parallel.tensor=2 parallel.context=4 train.recompute=true",
        "parallel.context=4 train.recompute=keep_attention model.encoding=rope+gape",
        "parallel.pipeline=2 model.layers=2 train.micro_batch=2",
        "parallel.context=4 train.recompute=true model.local_mixing=conv",
    ]
    hybrid = f"{' '.join(HYBRID)} model.layers=2 train.seq_len=2048"
    layouts += [
        f"parallel.context=2 parallel.context_method={method} {keys}"
        for method in ("ring", "all_gather", "all_to_all")
        for keys in (
            "model.encoding=alibi train.recompute=true",
            "model.encoding=rope+gape train.recompute=keep_attention",
            hybrid,
        )
    ]
    layouts += [
        f"parallel.context=4 train.seq_len=4096 model.layer_windows=[{x}]" for x in (300, 900)
    ]
    lines = [f"{SMALL} {layout}" for layout in layouts]
    for line, found in zip(lines, rehearsed(*lines), strict=True):
        config = load_config("tiny", line.split()[1:])
        model = make_plan(config).model
        planned = sent_by(model, config, pipeline_stages(model, config)[0], 0)._replace(zero=0)
        assert found["code"] == 0
        assert found["bytes_sent"] == pytest.approx(sum(planned), rel=0.03), line


def planted(body, fault):
    from decay_attention import operators

    real = getattr(operators, body)
    return mock.patch.object(operators, body, lambda *x: (fault(x[0]), real(*x))[1])


def item_in_forward():
    return planted("forward", lambda q: q.sum().item())


def list_in_backward():
    return planted("backward", lambda d_out: d_out[0, 0, 0].tolist())


@pytest.mark.parametrize("plant", [item_in_forward, list_in_backward])
def test_a_read_in_the_operators_body_fails(plant):
    (found,) = rehearsed(RING, plant=plant)
    assert (found["code"], found["host_reads"]) == (1, 1)
    assert f"{__file__}:" in found["stderr"]


def slopes_left_behind():
    return mock.patch.object(Constant, "on", lambda self, _: self._value)


def test_a_tensor_left_on_the_cpu_fails():
    (found,) = rehearsed(RING, plant=slopes_left_behind)
    assert found["code"] == 1 and "builtin_encodings.py:" in found["stderr"]
    assert "on cpu, where the others are on meta" in found["stderr"]


def test_the_largest_model_stays_within_its_budget():
    (found,) = rehearsed("64k-64xh100 parallel.data=4 parallel.tensor=4 parallel.context=4")
    assert (found["code"], found["host_reads"], found["backend"]) == (0, 0, "triton")
    assert found["launches"] <= 14_000
    assert 0 < found["sends"] <= 400


def test_the_micro_batch_is_the_one_that_a_gpu_would_get():
    size = make_plan(load_config("1.3b")).config.micro_batch
    default, stated = rehearsed("1.3b", f"1.3b train.micro_batch={size}")
    assert default["bytes_moved"] == pytest.approx(stated["bytes_moved"], rel=1e-3)


def test_bytes_are_counted_outside_products_and_attention(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    from counting import Counting

    x, total = torch.zeros(1, 1, 10, 8, dtype=torch.bfloat16), torch.zeros(10, 8)
    row, ids = total[0].expand(10, 8), torch.zeros(3, dtype=torch.long)
    with Counting("cpu") as counting:
        total.add_(x[0, 0]).copy_(row) @ total.T
        torch.nn.functional.embedding(ids, total)
        forward_operator(x, x, x, *[None] * 10, 0.0, "cpu", None, "ring")
    assert counting.bytes_moved == {"add_": 800, "copy_": 32 + 320, "embedding": 24 + 2 * 96}


def test_a_gate_moves_no_float32_copy_of_its_input():
    keys = f"{SMALL} parallel.zero=1 train.seq_len=4096 train.micro_batch=2 model.width=1024"
    plain, gated = rehearsed(*(f"{keys} model.encoding={x}" for x in ("alibi", "alibi+qdecay")))
    x = 2 * 4096 * 1024 * 2  # bytes. Adding up its gradients moves 3 x, and so would each copy
    assert 3 * x < gated["bytes_moved"] - plain["bytes_moved"] < 5 * x

"""What `eval` says that a result cost, and how it keeps within the memory that there is."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from decay_attention.cpu import backend
from pretrain.decoding import prefill
from pretrain.evaluation import cells, evaluated_model, publishing
from pretrain.evaluation.tasks import costs, perplexity
from pretrain.runs.rows import read_rows
from tests.pretrain.decoding.tiny import build, padded
from tests.pretrain.evaluation.test_evaluate import ids, run

TASKS = "--task=perplexity,needle,needle:likelihood,salience,lookup,inside"


def costs_in(out):
    return [row["cost"] for row in read_rows(out / "results.jsonl")]


def test_pairs_are_the_kernels_own_and_cover_every_weight_that_matters(
    saved, texts, tmp_path, monkeypatch, capsys
):
    counted, forward = [], backend.forward

    def counting(block, *others):
        result, pairs = forward(block, *others)
        counted.append(int(pairs.sum()) * (block.queries.q.shape[2] > 2))  # not the warm-up
        return result, pairs

    monkeypatch.setattr(backend, "forward", counting)
    line = ["--task=perplexity", "--lengths=2101", "--samples=2", f"--corpus={texts}"]
    _, samples = run(saved("alibi", num_hidden_layers=1), tmp_path, *line)
    (cost,), dense = costs_in(tmp_path), 2 * 4 * 2101 * 2102 / 2  # samples, heads and a triangle
    assert cost["pairs"] == pytest.approx(sum(counted) / dense, rel=1e-4)
    assert f"{cost['pairs']:.1%}" in capsys.readouterr().out
    model = build("alibi", num_hidden_layers=1)
    texts = (ids(x["prompt"] + x["answers"][0]) for x in samples)
    needed = sum((model(x, output_attentions=True).attentions[0] > 1e-5).sum() for x in texts)
    assert needed / dense < cost["pairs"] < 1


def test_a_new_token_counts_its_keys_and_padding_is_no_causal_pair():
    model, calls = build("alibi", layer_windows=[4, 0]), []
    with costs.watching_calls(model, calls.append):
        model.generate(**padded([list(b"0123456789"), list(b"012")]), max_new_tokens=3)
    assert [x.causal.tolist() for x in calls[2:]] == [[11, 4]] * 2 + [[12, 5]] * 2
    assert [x.computed[0].tolist() for x in calls[2:]] == [[n] * 4 for n in (4, 11, 4, 12)]


def test_costs_add_up_over_parts_and_resumes(saved, tmp_path, monkeypatch, capsys):
    """Each batch takes one second by this clock."""
    monkeypatch.setattr(costs, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    model, line = saved("alibi"), ["--task=lookup", "--lengths=128", "--batch-tokens=256"]
    run(model, tmp_path / "whole", *line, "--samples=6")
    run(model, tmp_path / "parts", *line, "--samples=6", "--part=1/2")  # two batches
    run(model, tmp_path / "parts", *line, "--samples=1")
    run(model, tmp_path / "parts", *line, "--samples=6")
    (whole,), (parts,) = costs_in(tmp_path / "whole"), costs_in(tmp_path / "parts")
    assert (whole["seconds"], parts["seconds"], parts["pairs"]) == (3, 4, whole["pairs"])
    peaks = [x["cost"]["memory_gb"] for x in read_rows(tmp_path / "parts/samples.jsonl")]
    assert parts["memory_gb"] == pytest.approx(max(peaks), rel=1e-4)

    capsys.readouterr()
    run(saved("rope"), tmp_path / "rope", "--task=inside", "--lengths=256", "--samples=1")
    header, row, *_ = capsys.readouterr().out.splitlines()
    assert header.endswith("seconds  peak GB") and row.endswith("attention entropy in nats")


def test_a_peak_is_its_own_cells():
    model = build("rope")
    meter, peaks = costs.Meter(model), []
    for size in (1 << 27, 1):
        with meter.measuring((size,)) as cost:
            model(ids("a"))
            torch.ones(size, dtype=torch.uint8)
        peaks.append(cost["memory_gb"])
    assert peaks[1] < peaks[0]  # that of a process could never fall


@pytest.mark.parametrize("kind", ["rope+gape", "llama"])
def test_chunks_and_a_device_map_change_no_score(saved, texts, tmp_path, monkeypatch, kind):
    model = saved(kind, num_hidden_layers=3)
    line = [TASKS, "--lengths=400", "--samples=1", f"--corpus={texts}", "--decoder=greedy"]
    _, expected = run(model, tmp_path / "whole", *line)
    fed, places, load = [], set(), evaluated_model.load_model

    def watched(*arguments):
        model, tokenizer = load(*arguments)
        places.update(model.hf_device_map.values())
        widest = model.model.layers[0].mlp.up_proj
        widest.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].shape[1]))
        return model, tokenizer

    monkeypatch.setattr(evaluated_model, "load_model", watched)
    monkeypatch.setattr(prefill, "CHUNK_TOKENS", 133)  # which leaves a chunk of one token
    _, samples = run(model, tmp_path / "out", *line, "--device-map=cpu=180KB")
    assert (places, max(fed)) == ({"cpu", "disk"}, 133)
    for name in ("output", "gate", "pairs"):
        assert [x.get(name) for x in samples] == [x.get(name) for x in expected]
    scores = [x["score"] for x in expected]
    assert [x["score"] for x in samples] == pytest.approx(scores, rel=1e-3, abs=0)
    assert run(model, tmp_path / "whole", *line, "--device-map=cpu=1KB")[1] == expected


def _full_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize(
    "allocate", [lambda: torch.empty(1 << 58), lambda: bytearray(1 << 60), _full_gpu]
)
def test_running_out_of_memory_is_explained_and_loses_no_sample(
    saved, texts, tmp_path, monkeypatch, capsys, allocate
):
    model, score = saved("nope"), cells.run_passages
    line = ["--task=perplexity", "--lengths=32,64", "--samples=2", f"--corpus={texts}"]
    with monkeypatch.context() as patch:
        patch.setattr(
            cells, "run_passages", lambda *x: allocate() if len(x[2][0]) == 64 else score(*x)
        )
        _, kept = run(model, tmp_path, *line, status=2)
    message = capsys.readouterr().err.splitlines()[-1]
    assert "ran out of memory while scoring perplexity at 64 tokens" in message
    assert "--batch-tokens 64" in message
    _, samples = run(model, tmp_path, *line, "--batch-tokens=64")
    assert (samples[:2], [x["length"] for x in samples]) == (kept, [32, 32, 64, 64])


def test_a_run_gains_a_results_first_cost_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "used_destinations", lambda _: [])
    result = {"step": 1, "task": "kv", "length": 64, "decoder": "greedy", "score": 50}
    for cost in ({}, {}, {"cost": {"seconds": 1}}, {"cost": {"seconds": 2}}):
        publishing.publish(tmp_path, [result | cost])
    rows = read_rows(tmp_path / "evaluations.jsonl")
    assert [row.get("cost") for row in rows] == [None, {"seconds": 1}]


def test_chunked_losses_are_those_of_the_whole_text_under_dynamic_rope(monkeypatch):
    monkeypatch.setattr(prefill, "CHUNK_TOKENS", 8)
    scaling = {"rope_type": "dynamic", "factor": 4.0}
    ours, whole = (build("llama", max_position_embeddings=8, rope_scaling=scaling) for _ in "ab")
    tokens = torch.arange(20)[None]
    expected = whole(tokens, labels=tokens).loss.item()
    assert perplexity.token_losses(ours, tokens.tolist()).mean() == pytest.approx(expected, 1e-5)

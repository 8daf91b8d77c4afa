"""lm-eval's tasks, on local data, against lm-eval itself."""

import ast
import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import datasets
import lm_eval.tasks
import nltk
import pytest
import torch
from lm_eval.models.huggingface import HFLM
from scipy import stats

from pretrain.decoding import PCD, prefill
from pretrain.evaluation import progress
from pretrain.evaluation.store import read_settings
from pretrain.evaluation.tasks import costs, harness
from pretrain.report.history import Key
from pretrain.report.runs import Group, load_groups
from pretrain.runs.evaluations import basis_of, without_cost
from pretrain.runs.rows import read_rows, replace_rows
from tests.pretrain.decoding.tiny import build, byte_tokenizer
from tests.pretrain.evaluation.test_evaluate import ids, run

THEIRS = Path(lm_eval.tasks.__file__).parent
GENERATING = {
    "output_type": "generate_until",
    "doc_to_target": "a",
    "generation_kwargs": {"until": ["zzz"], "max_gen_toks": 6},
    "metric_list": [{"metric": "exact_match"}],
}
CHOOSING = {
    "output_type": "multiple_choice",
    "doc_to_choice": ["yes", "no"],
    "doc_to_target": "label",
    "num_fewshot": 2,
    "metric_list": [{"metric": "acc"}],
}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """NLTK downloads its sentence splitter unless it finds the folder."""
    (tmp_path / "nltk/tokenizers/punkt_tab").mkdir(parents=True)
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path / "nltk")])
    monkeypatch.setattr(nltk, "download", lambda *_: pytest.fail("NLTK would download"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.fixture
def task(tmp_path):
    """Writes the task `mine`, and gives the options that run it."""

    def write(rows, settings):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        data = {"dataset_path": "json", "dataset_name": None, "test_split": "test"}
        data["dataset_kwargs"] = {"data_files": {"test": f"{tmp_path}/rows.jsonl"}}
        question = {} if "include" in settings else {"doc_to_text": "q"}
        (tmp_path / "mine.yaml").write_text(
            json.dumps({"task": "mine"} | data | question | settings)
        )
        return ["--task=lm-eval:mine", f"--include-path={tmp_path}"]

    return write


def test_nothing_is_cut_and_only_the_task_and_the_decoder_decide(saved, task, tmp_path):
    prompts = ["The key is 47. " + "filler " * 400, "short"]
    options = task([{"q": x, "a": "47"} for x in prompts], GENERATING)
    options += ["--decoder=greedy", "--decoder=pcd"]
    model = saved("llama", max_position_embeddings=64)
    hidden = {"max_new_tokens": 200, "repetition_penalty": 3.0, "num_beams": 2}
    Path(model, "generation_config.json").write_text(json.dumps(hidden))
    results, samples = run(model, tmp_path / "out", *options)
    assert [(x["task"], x["score"], x["longest_prompt"]) for x in results] == [
        ("lm-eval:mine/exact_match", 0, 2815)
    ] * 2
    assert results[0]["generation"]["mine"]["max_gen_toks"] == 6
    outputs = [row["output"] for row in samples if "output" in row]
    llama = build("llama", max_position_embeddings=64)
    new = (
        PCD(beta=beta).generate(llama, ids(x), max_new_tokens=6)[0, -6:]
        for beta in (0, 2.5)
        for x in prompts
    )
    assert outputs == [byte_tokenizer().decode(x, skip_special_tokens=True) for x in new]
    assert outputs[:2] != outputs[2:]
    assert run(model, tmp_path / "out", *options) == [results, samples]


def test_scores_are_the_harnesss_own_and_an_accuracy_has_wilsons_interval(saved, task, tmp_path):
    options = task([{"q": f"Is {n} odd?", "label": int(n > 0)} for n in range(6)], CHOOSING)
    (result,), samples = run(saved("llama"), tmp_path / "out", *options, "--seed=5")
    expected = lm_eval.simple_evaluate(
        HFLM(build("llama"), tokenizer=byte_tokenizer()), tasks=["mine"], fewshot_random_seed=5,
        task_manager=lm_eval.tasks.TaskManager(include_path=str(tmp_path), include_defaults=False),
    )  # fmt: skip
    assert [(row["prompt"], row["output"]) for row in samples[:-1]] == [
        (x["arguments"][0][0], "\n".join(map(str, x["filtered_resps"])))
        for x in expected["samples"]["mine"]
    ]
    score, error = (expected["results"]["mine"][f"acc{x},none"] for x in ("", "_stderr"))
    assert abs(score - 0.5) + 1.96 * error > 0.5  # its own interval would leave 0 to 1
    wilson = stats.binomtest(round(6 * score), 6).proportion_ci(method="wilson")
    assert [result[x] for x in ("score", "low", "high")] == pytest.approx([score, *wilson])


def test_a_group_scores_as_the_stock_harness_does_by_default(
    saved, task, tmp_path, monkeypatch, capsys
):
    """`sciq` is built in, and reads local rows here. It alone is indexed, which is quicker."""
    monkeypatch.setattr(lm_eval.tasks.manager, "__file__", str(THEIRS / "sciq/manager.py"))
    rows = [
        {"q": f"{n} and {n}?", "a": "", "support": "", "question": f"{n}?"}
        | {"correct_answer": chr(97 + n), **{f"distractor{x}": "xyz"[:x] for x in (1, 2, 3)}}
        for n in range(6)
    ]
    _, include = task(rows, GENERATING | {"num_fewshot": 1})
    files = dict.fromkeys(("train", "validation", "test"), f"{tmp_path}/rows.jsonl")
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "q"}
    rolling |= {"task": "text", "test_split": "test", "num_fewshot": 0}
    group = {"group": "all", "task": ["sciq", "mine", rolling], "num_fewshot": 2}
    group |= {"dataset_path": "json", "dataset_kwargs": {"data_files": files}}
    group |= {"aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "all.yaml").write_text(json.dumps(group))
    model = saved("llama")
    results, samples = run(model, tmp_path / "out", "--task=lm-eval:all", include)
    stock = lm_eval.simple_evaluate(
        "hf", {"pretrained": model}, ["all"], device="cpu", bootstrap_iters=0,
        task_manager=lm_eval.tasks.TaskManager(include_path=str(tmp_path)),
    )  # fmt: skip
    assert [(row["prompt"], row["output"]) for row in samples[:-1]] == [
        (x["arguments"][0][0], "\n".join(map(str, x["filtered_resps"])))
        for own in stock["samples"].values()
        for x in own
    ]
    assert {row["task"]: row["score"] for row in results} == {
        f"lm-eval:{name}/{key.removesuffix(',none')}": value
        for name, values in stock["results"].items()
        for key, value in values.items()
        if key.endswith(",none") and "stderr" not in key
    }
    assert (len(results), len(samples)) == (7, 19)

    for member, message in {"sciqq": "has no task sciqq", "all": "contains itself"}.items():
        (tmp_path / "all.yaml").write_text(json.dumps({"group": "all", "task": [member]}))
        run(model, tmp_path / "bad", "--task=lm-eval:all", include, status=2)
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["alibi", "llama"])
def test_a_long_input_goes_in_chunks_and_scores_the_same_from_the_disk(
    saved, task, tmp_path, monkeypatch, kind
):
    """Against the harness's own sums, which an input of one chunk gets."""
    text = "The key is 47. " + "filler " * 40
    choosing = CHOOSING | {"doc_to_choice": ["a", "b", "maybe"], "num_fewshot": 0}
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "q"}
    _, include = task([{"q": text, "label": 0}], choosing)
    mine = json.loads((tmp_path / "mine.yaml").read_text())
    data = {name: mine[name] for name in mine.keys() - choosing.keys()}
    for name, settings in {"text": rolling, "say": GENERATING}.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(data | settings | {"task": name}))
    model = saved(kind)
    line = ["--task=lm-eval:mine,lm-eval:text,lm-eval:say", include, "--lengths=200"]
    _, expected = run(model, tmp_path / "whole", *line)
    monkeypatch.setattr(prefill, "CHUNK_TOKENS", 64)
    monkeypatch.setattr(prefill, "CHUNK_LOGITS", 16 * 257)
    shapes = []

    def see(module, _, output):
        if isinstance(module, torch.nn.Linear):
            shapes.append(output.shape[1:])

    with torch.nn.modules.module.register_module_forward_hook(see):
        _, samples = run(model, tmp_path / "out", *line, "--device-map=cpu=1KB")
    assert max(n for n, _ in shapes) == 64
    assert max(n for n, width in shapes if width == 257) == 16
    for ours, theirs in zip(samples[::2], expected[::2], strict=True):
        if ours["subtask"] == "say":
            assert ours["output"] == theirs["output"]
        else:
            found, wanted = (
                list(map(ast.literal_eval, x["output"].split("\n"))) for x in (ours, theirs)
            )
            torch.testing.assert_close(found, wanted, rtol=1e-5, atol=0)


def test_examples_of_the_old_seed_are_drawn_again_and_never_mixed(
    saved, task, tmp_path, monkeypatch
):
    options = task([{"q": f"Is {n} odd?", "label": n % 2} for n in range(6)], CHOOSING)
    model, out = saved("llama"), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(harness, "_DEFAULT_SEED", 0)
        (old,), old_samples = run(model, out, *options)
    del old["fewshot_seed"]
    for name, row in {"results.jsonl": old, "evaluation.json": read_settings(out)}.items():
        replace_rows(out / name, [row | {"format_version": 2}])
    (new,), samples = run(model, out, *options)
    assert [x["prompt"] for x in samples[:-1]] != [x["prompt"] for x in old_samples[:-1]]
    assert (new["fewshot_seed"], basis_of(new) == basis_of(old)) == (1234, False)
    seeds = Group("", [x.runs[0] for x in load_groups([out / "version-2", out])])
    assert list(map(without_cost, seeds.rows(Key(new["task"], None)))) == [new]


def test_a_stop_loses_no_document_and_parts_share_a_task(saved, task, tmp_path, monkeypatch):
    options = task([{"q": f"{n}?", "a": ""} for n in range(7)], GENERATING | {"repeats": 2})
    model, options = saved("llama"), [*options, "--temperature=1"]
    expected = run(model, tmp_path / "whole", *options)
    monkeypatch.setattr(costs, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    asked, generate = [], HFLM.generate_until

    def counted(self, requests, **others):
        asked.append(requests[0].args[0])
        return generate(self, requests, **others)

    monkeypatch.setattr(HFLM, "generate_until", counted)
    run(model, tmp_path / "out", *options, "--part=1/3")
    assert asked == ["1?", "4?"]
    with monkeypatch.context() as patch:
        patch.setattr(progress, "stop_requested", lambda: len(asked) == 4)
        run(model, tmp_path / "out", *options, status=75)
    assert run(model, tmp_path / "out", *options) == expected
    assert sorted(asked) == [f"{n}?" for n in range(7)]
    assert next(read_rows(tmp_path / "out/results.jsonl"))["cost"]["seconds"] == 7  # one each
    assert not list(tmp_path.glob("out/responses-*"))


def test_its_ruler_is_made_to_our_lengths_with_the_models_tokenizer(saved, tmp_path, capsys):
    model, options = saved("llama"), [f"--include-path={THEIRS}/ruler", "--samples=1"]
    line = ["--task=lm-eval:niah_single_1", "--lengths=64,1k"]
    (short, result), samples = run(model, tmp_path / "out", *options, *line)
    assert "leaves no room for the prompt" in short["missing"]
    assert (result["task"], result["length"]) == ("lm-eval:niah_single_1/score", 1024)
    assert 400 < samples[1]["prompt_tokens"] == len(samples[1]["prompt"]) <= 1024 - 128
    assert (result["score"], result["high"]) == (0, pytest.approx(0.79, abs=0.01))
    assert run(model, tmp_path / "out", *options, line[0], "--lengths=64")[0][1] == result

    run(model, tmp_path / "vt", *options, "--task=lm-eval:ruler_vt", status=2)  # it would not end
    assert "of at least 3 bytes each" in capsys.readouterr().err


def test_a_task_that_samples_and_names_no_temperature_has_1(saved, task, tmp_path):
    sampling = {"generation_kwargs": {"until": ["zzz"], "max_gen_toks": 2, "do_sample": True}}
    options = task([{"q": "?", "a": ""}], GENERATING | sampling)
    used = run(saved("llama"), tmp_path / "out", *options)[0][0]["generation"]["mine"]
    assert (used["do_sample"], used["temperature"]) == (True, 1)


def test_longbench_loads_with_our_extra(saved, task, tmp_path):
    settings = {"include": f"{THEIRS}/longbench/hotpotqa.yaml"}
    options = task([{"context": "It is 4.", "question": "What?", "answers": ["4"]}], settings)
    results, samples = run(saved("llama"), tmp_path / "out", *options)
    assert [x["task"] for x in results] == ["lm-eval:mine/score", "lm-eval:mine/qa_f1_score"]
    assert "passages.\nIt is 4.\n" in samples[0]["prompt"]
    assert results[0]["generation"]["mine"]["do_sample"] is False  # though it names a temperature


@pytest.mark.parametrize(
    ("settings", "rows", "message"),
    [
        ({"unsafe_code": True}, '{"q": "", "a": ""}', "runs code that the model writes"),
        ({}, '{"q": ', "check the task's files"),
    ],
)
def test_a_task_that_cannot_run_is_explained(
    saved, task, tmp_path, capsys, settings, rows, message
):
    options = task([], GENERATING | settings)
    (tmp_path / "rows.jsonl").write_text(rows)
    run(saved("llama"), tmp_path / "out", *options, status=2)
    assert message in capsys.readouterr().err
    assert not list(read_rows(tmp_path / "out/samples.jsonl"))

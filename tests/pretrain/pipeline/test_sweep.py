import pytest
import torch

from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.cli.main import main
from pretrain.config.encoding_parts import BUILTIN_ENCODINGS
from pretrain.errors import UserError
from pretrain.pipeline.sweep import by_run, expand
from pretrain.runs.folder import open_run_folder
from pretrain.runs.lock import locked
from pretrain.runs.metrics import read_metrics
from pretrain.runs.rows import append_rows, read_rows
from tests.pretrain.small_runs import SMALL
from tests.test_docs import example


def names(*arguments):
    return [config.run_dir.name for config in expand(*arguments, on_one_machine=True)[1]]


def test_the_configs_grids_multiply_the_command_lines(tmp_path):
    (tmp_path / "my.yaml").write_text(
        f"run_dir: {tmp_path}/sweep\nsweep:\n- model.encoding=rope,alibi seed=0\n"
        "- model.encoding=rope seed=0,1\n"
    )
    assert names(f"{tmp_path}/my.yaml", ["data.skip_batches=[1,2]"]) == [
        *("encoding=rope,seed=0", "encoding=alibi,seed=0", "encoding=rope,seed=1")
    ]
    assert names(f"{tmp_path}/my.yaml", ["seed=5", "train.lr=1,2"])[:2] == [
        *("encoding=rope,lr=1", "encoding=rope,lr=2")
    ]
    with pytest.raises(UserError, match=r"train\.lr is 'fast'"):
        names(f"{tmp_path}/my.yaml", ["train.lr=1,fast"])


def test_the_large_study_has_the_ten_encodings_and_no_seed_that_chose_the_defaults(tmp_path):
    study, tuning = (
        expand(name, [f"run_dir={tmp_path}"], on_one_machine=True)[1]
        for name in ("study-360m", "study-defaults")
    )
    assert {config.model.encoding for config in study} == {
        name for name, parts in BUILTIN_ENCODINGS.items() if not parts.composed
    }
    assert {config.seed for config in study}.isdisjoint(config.seed for config in tuning)
    assert study[0].evaluation.seed != tuning[0].evaluation.seed
    assert len(by_run(study)) == 27
    assert all((x.data, x.train) == (study[0].data, study[0].train) for x in study)


def test_the_study_gives_every_model_the_recall_presets_advantages(tmp_path):
    def shared(config):
        model, train = config.model, config.train.model_copy(update={"reach_penalty": 0})
        return config.data, train, model.layers, model.width, model.local_mixing, model.length_scale

    study, (recall,) = (
        expand(name, [f"run_dir={tmp_path}"], on_one_machine=True)[1]
        for name in ("study", "recall")
    )
    assert (study[0].model, study[0].train) == (recall.model, recall.train)
    assert {config.seed for config in study} == {1, 2, 3, 4, 5}  # others tuned the preset
    for cells in (x for x in by_run(study) if not x[0].init_from):
        assert shared(cells[0]) == shared(recall)
        assert any(65_536 in x.evaluation.lengths and not x.evaluation.length_scale for x in cells)


@pytest.mark.parametrize(("key", "cells"), [("model.encoding=rope", 5), ("model.layers=3", 14)])
def test_the_study_takes_other_models(tmp_path, key, cells):
    assert len(expand("study-360m", [f"run_dir={tmp_path}", key, "seed=0"], True)[1]) == cells


@pytest.mark.parametrize("preset", ["tiny", "study", "study-360m", "compare-4k-64k"])
def test_a_presets_encodings_get_one_length_scale_and_rope_its_yarn_row(preset, tmp_path):
    keys = [f"run_dir={tmp_path}", "model.encoding=rope,nope,fox,alibi+qdecay", "seed=0"]
    cells = expand(preset, keys[:1] if preset == "study" else keys, on_one_machine=False)[1]
    assert len({x.model.length_scale.replace("auto", "reach") for x in cells}) == 1
    stretched = {x.model.encoding for x in cells if x.evaluation.rope_scaling == "yarn"}
    assert stretched == (set() if preset == "tiny" else {"rope"})


def test_the_studys_retrofit_starts_from_the_rope_of_its_seed(tmp_path, capsys):
    cells = expand("study", [f"run_dir={tmp_path}", "seed=2"], on_one_machine=True)[1]
    retrofits = {(x.seed, x.init_from.name, x.model.gape.strength) for x in cells if x.init_from}
    assert retrofits == {(2, "encoding=rope", 0.001)}
    assert len(by_run(cells)) == 13
    assert not [*tmp_path.iterdir(), *capsys.readouterr().err]


def test_cells_that_differ_in_evaluation_share_a_run_unless_they_follow_training(tmp_path, capsys):
    keys = [f"run_dir={tmp_path}", "seed=0,1", "evaluation.length_scale=null,reach"]
    assert names("tiny", keys) == ["seed=0", "seed=0", "seed=1", "seed=1"]
    assert len(set(names("tiny", [*keys, "evaluation.every=50"]))) == 4
    assert not capsys.readouterr().err
    assert names("tiny", [keys[0], "evaluation.seed=0,1"]) == ["run", "run"]
    assert "differ in evaluation.seed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("seed=0,1 init_from=null,[model.encoding=fox]", "no cell sets just model.encoding=fox"),
        ("model.width=48,96 init_from=null,[model.width=48]", "model.width was 48 and is 96"),
        ("evaluation.gate_floor=null,1 model.encoding=rope", "is for QDecay"),
        ("evaluation.rope_scaling=yarn evaluation.rope_factor=2", "is for RoPE"),
        ("evaluation.tasks=facts,absent.py:Mine", "cannot read the task absent.py"),
    ],
)
def test_every_cell_is_checked_before_any_trains(data, tmp_path, capsys, keys, message):
    assert main(["sweep", "tiny", f"data.path={data}", f"run_dir={tmp_path}", *keys.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_run_is_trained_and_exported_once_and_another_starts_from_it(
    data, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "rooms.py").write_text(example("evaluation.md", "python"))
    (tmp_path / "my.yaml").write_text(
        "extends: tiny\nevaluation: {lengths: [200], samples: 2}\nsweep:\n"
        "- init_from=[model.encoding=rope] model.encoding=rope+gape train.only_gates=true\n"
        "  evaluation.tasks=[]\n"
        "- model.encoding=rope evaluation.tasks=facts_multikey\n"
        "- model.encoding=rope evaluation.tasks=rooms.py:Rooms\n"
        "  evaluation.rope_scaling=yarn evaluation.rope_factor=2\n"
    )
    line = ["sweep", "my.yaml", *SMALL, f"data.path={data}", "tracking.uri=off", "--jobs=2"]
    assert main(line) == 0
    assert capsys.readouterr().out.count(": train\n") == 2
    rope, child = sorted(tmp_path.glob("runs/my/*=*"))
    before, after = map(latest_checkpoint, (rope, child))
    assert all(torch.equal(before.read(name), after.read(name)) for name in before.names())
    results = read_rows(rope / "evaluations.jsonl")
    assert [(x["task"], x["rope_scaling"]) for x in results] == [
        *(("facts_multikey", None), ("rooms.py:Rooms", "yarn"))
    ]
    (cached,) = rope.glob("export-cache/*/model.safetensors")
    assert cached.samefile(rope / "export-3" / "model.safetensors")

    assert main(line) == 0
    assert capsys.readouterr().out.count("finished already") == 2

    own = list(read_rows(rope / "evaluations.jsonl"))[-1]
    append_rows(rope / "evaluations.jsonl", [own | {"basis": "another version of the task"}])
    assert main(line) == 0
    assert list(read_rows(rope / "evaluations.jsonl"))[-1]["basis"] == own["basis"]


def test_train_says_what_prepares_a_configs_inputs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "study"]) == 2
    assert "is not prepared yet; `pretrain sweep`" in capsys.readouterr().err


def test_runs_may_not_prepare_one_folder_in_two_ways(texts, tmp_path, capsys):
    keys = [f"data.inputs={texts}", f"data.path={tmp_path}/data", f"run_dir={tmp_path}/grid"]
    assert main(["sweep", "tiny", *keys, "data.deduplicate=true,false"]) == 2
    assert "would be prepared in two ways" in capsys.readouterr().err


def test_a_local_sweep(texts, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    keys = [
        *SMALL,
        f"data.inputs={texts}",
        f"data.path={tmp_path}/data",
        f"run_dir={tmp_path}/grid",
    ]
    keys += ["train.lr=0", "evaluation.tasks=[]", "model.encoding=rope,alibi+qdecay"]
    assert main(["sweep", "tiny", *keys, "--jobs=2"]) == 0
    runs = [tmp_path / "grid" / f"encoding={name}" for name in ("rope", "alibi+qdecay")]
    rope, gated = map(latest_checkpoint, runs)
    assert all(torch.equal(rope.read(name), gated.read(name)) for name in rope.names())
    assert rope.positions == gated.positions
    assert len({tuple(row["context"] for row in read_metrics(run)) for run in runs}) == 1
    assert "encoding=alibi+qdecay" in (tmp_path / "grid" / "report.html").read_text()

    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{tmp_path}/grid/mlflow.db")
    experiment = client.get_experiment_by_name("decay-pretrain").experiment_id
    assert len(client.search_runs([experiment], "tags.`group` = 'grid'")) == 2

    capsys.readouterr()
    assert main(["sweep", "tiny", *keys]) == 0
    assert capsys.readouterr().out.count("finished already") == 2
    assert names("tiny", [*keys, "seed=0,1"])[:2] == ["encoding=rope", "encoding=rope,seed=1"]
    older = (runs[0] / "config.yaml").read_text()
    older = older.replace("  compile: null\n", "").replace("  clip: 1.0\n", "")
    assert "clip" not in older
    (runs[0] / "config.yaml").write_text(older)  # as if a later release had added those keys
    assert names("tiny", keys) == [run.name for run in runs]
    assert "warning" not in capsys.readouterr().err
    names("tiny", [*keys, "model.length_scale=length"])
    assert "set evaluation.length_scale" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"trained with another train\.clip"):
        names("tiny", [*keys, "train.clip=2"])
    assert main(["status", f"{tmp_path}/grid"]) == 0
    assert capsys.readouterr().out.count("step 3 of 3") == 2

    def states():
        assert main(["status", f"{tmp_path}/grid"]) == 0
        return capsys.readouterr().out.splitlines()[-1]

    with locked(evaluation := runs[0] / "evaluation-3-abcdef"):
        assert states() == "Runs: 1 done, 1 running."
    assert states() == "Runs: 1 done, 1 stopped."
    (evaluation / "results.jsonl").touch()
    assert states() == "Runs: 2 done."


def test_a_sweep_goes_on_with_the_keys_that_a_refusal_asks_for(tmp_path):
    keys = [f"run_dir={tmp_path}/sweep", "data.path=data", "data.inputs=gone.jsonl", "seed=0,1"]
    for config in expand("tiny", keys, on_one_machine=True)[1]:
        open_run_folder(config, 0)
    for key in ("data.inputs=[]", "data.allow_repeats=true"):
        assert names("tiny", [*keys, key]) == ["seed=0", "seed=1"]
    with pytest.raises(UserError, match=r"another data\.inputs"):
        names("tiny", [*keys, "data.inputs=other.jsonl"])

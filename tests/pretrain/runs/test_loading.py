"""A run that began before a default or its preset changed goes on as it began."""

import json
import tarfile
from pathlib import Path

import pytest
import yaml

from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.config.earlier_defaults import EARLIER_DEFAULTS, EarlierDefault
from pretrain.config.run import default_settings, experiment_settings, flattened
from pretrain.errors import UserError
from pretrain.pipeline.sweep import expand
from pretrain.runs.folder import IDENTITY, open_run_folder
from pretrain.runs.loading import load_config
from pretrain.runs.planned import read_planned
from pretrain.training.fitting import with_dtype
from pretrain.training.preflight import preflight
from tests.pretrain.small_runs import in_layout, metrics_of, small_config


def began_in_the_release(run, *keys):
    """It had no `model.slope_order`, and left `parallel.zero` to its default."""
    old = ["model.slope_order=standard", "train.dtype=bfloat16", f"run_dir={run}"]
    open_run_folder(load_config("125m", [*keys, *old]), 0)
    record = json.loads((run / IDENTITY).read_text())
    del record["starts"][0]["changes"]["model.slope_order"]
    record["starts"][0]["changes"]["parallel.zero"] = "None"
    (run / IDENTITY).write_text(json.dumps(record))


def choices(config):
    return config.model.slope_order, config.zero_stage


def test_stored_defaults_beat_the_preset_and_not_the_user(tmp_path):
    old, new = (f"run_dir={tmp_path / name}" for name in ("old", "new"))
    began_in_the_release(tmp_path / "old")
    open_run_folder(load_config("125m", [new]), 0)
    assert choices(load_config("125m", [old])) == ("standard", 2)
    assert choices(load_config("125m", [new])) == ("balanced", 1)
    assert choices(load_config("125m", [old, "parallel.zero=1"])) == ("standard", 1)


def test_a_run_keeps_its_dtype_on_another_device(tmp_path):
    for name, began_on_gpu in (("float32", False), ("bfloat16", True)):
        keys = [f"run_dir={tmp_path / name}"]
        open_run_folder(with_dtype(load_config("125m", keys), began_on_gpu), 0)
        for stated in ([], ["train.dtype=auto"]):  # a queued job's config states every key
            resumed = load_config("125m", keys + stated)
            assert with_dtype(resumed, not began_on_gpu).train.dtype == name


def test_a_sweeps_new_runs_follow_its_old_ones(tmp_path):
    began_in_the_release(tmp_path / "seed=0", "seed=0")
    _, configs = expand("125m", [f"run_dir={tmp_path}", "seed=0,1"], on_one_machine=False)
    assert list(map(choices, configs)) == [("standard", 2)] * 2


def test_a_value_is_kept_only_where_it_suits_and_is_not_a_rows_own(tmp_path):
    run = tmp_path / "run"
    open_run_folder(
        load_config("125m", [f"run_dir={run}", "parallel.zero=3", "model.slope_order=standard"]), 0
    )
    assert choices(load_config("125m", [f"run_dir={run}"])) == ("standard", 3)
    assert choices(load_config("125m", [f"run_dir={run}", "parallel.pipeline=2"]))[1] == 1
    keys = [f"run_dir={tmp_path}/other", "sweep=[seed=0, model.slope_order=standard]"]
    assert choices(load_config("125m", keys, sibling=run)) == ("balanced", 3)


def test_a_null_that_has_an_old_meaning_is_not_stored_now():
    with_rules = {key for key, row in EARLIER_DEFAULTS.items() if callable(row.value)}
    assert not {key for key in with_rules if default_settings()[key] is None}


def unpacked_run(version, folder):
    with tarfile.open(Path(__file__).parents[2] / f"fixtures/format-{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "run"


# What format 1's run did about the keys that it lacks. Those that meant `None` are left out.
UNSAID = {
    **{"data.packing": "concatenate", "data.allow_repeats": False, "model.local_mixing": "none"},
    **{"model.slope_order": "standard", "model.sinks": False, "model.output_gate": False},
    **{"model.layer_encodings": [], "model.layer_windows": [], "model.length_scale": "none"},
    **{"model.decay.gain": 1.0, "model.gape.gain": 1.0, "train.optimizer": "adamw"},
    **{"train.reach_penalty": 0.0, "train.spike_sigmas": 0.0, "parallel.context_method": "ring"},
}
# The keys that its user set.
STATED = """data.path model.encoding model.layers model.width model.kv_heads model.mlp_width
    train.steps train.seq_len train.global_batch train.lr parallel.tensor"""


def test_a_stored_run_resumes_with_the_defaults_that_it_had(tmp_path):
    """If this fails, a default has changed without its row in `EARLIER_DEFAULTS`."""
    run = unpacked_run(1, tmp_path)
    record = yaml.safe_load((run / "config.yaml").read_text())
    stored = flattened(record)
    (tmp_path / "my.yaml").write_text(yaml.safe_dump({x: stored[x] for x in STATED.split()}))
    config = load_config(tmp_path / "my.yaml", [f"run_dir={run}"])
    assert experiment_settings(config.record()) == experiment_settings(record)
    assert (config.zero_stage, config.micro_batch) == (2, 2)
    keys = [f"run_dir={run}", "train.micro_batch=1"]  # which would give a new run ZeRO-1
    assert load_config(tmp_path / "my.yaml", keys).zero_stage == 2
    assert with_dtype(config, for_gpu=True).train.dtype == "float32"
    for settings in (config.record(), latest_checkpoint(run).settings):
        assert UNSAID.items() <= flattened(settings).items()


@pytest.mark.parametrize("version", [1, 2])
def test_one_row_reaches_every_reader_of_a_stored_config(version, tmp_path, monkeypatch):
    """Both rows say what these runs did not do, so no default can pass for them."""
    run = unpacked_run(version, tmp_path)
    monkeypatch.setitem(EARLIER_DEFAULTS, "model.local_mixing", EarlierDefault("conv"))
    rule = EarlierDefault(lambda ranks: ranks + 1, ("parallel.tensor",))
    monkeypatch.setitem(EARLIER_DEFAULTS, "parallel.zero", rule)
    checkpoint = latest_checkpoint(run)
    plan = json.loads((checkpoint.path / "manifest.json").read_text())
    plan |= {"path": str(run), "gates": {}, "tokenizer": "bytes", "format_version": 1}
    (run / "slurm").mkdir(exist_ok=True)
    (run / "slurm/planned.json").write_text(json.dumps(plan))
    planned = read_planned(run)
    resumed, copied = (load_config(run / "config.yaml", [f"run_dir={x}"]) for x in (run, "new"))
    for settings in (checkpoint.settings, planned.settings, resumed.record(), copied.record()):
        assert (settings["model"]["local_mixing"], settings["parallel"]["zero"]) == ("conv", 3)
    assert checkpoint.architecture.local_mixing == planned.architecture.local_mixing == "conv"
    record = yaml.safe_load((run / "config.yaml").read_text())
    assert experiment_settings(record)["model.local_mixing"] == "conv"
    changes = open_run_folder(resumed, checkpoint.step).starts[-1].changes
    assert not {"model.local_mixing", "parallel.zero"} & set(changes)


def test_slopes_keep_their_order_once_they_are_trained(data, tmp_path):
    runs = [
        small_config(data, tmp_path / name, f"model.encoding={name}", "train.steps=1")
        for name in ("alibi", "rope")
    ]
    in_layout(metrics_of, runs)

    def start(run, *keys):
        keys = ["model.slope_order=balanced", *keys]
        return preflight(small_config(data, tmp_path / run, *keys)).architecture.slope_order

    assert start("new", f"init_from={tmp_path}/rope", "model.encoding=rope+qdecay") == "balanced"
    for run, key in (("alibi", "model.encoding=alibi"), ("new", f"init_from={tmp_path}/alibi")):
        with pytest.raises(UserError, match="slope_order was standard and is balanced"):
            start(run, key)

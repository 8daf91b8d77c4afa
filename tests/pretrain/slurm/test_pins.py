"""The steps that queued jobs name outlast pruning, until those jobs have done with them."""

import shutil

import pytest

from pretrain.checkpoint.saving import prune
from pretrain.cli.main import main
from pretrain.config.run import CheckpointConfig
from pretrain.runs.pins import protected_steps, read_pins
from tests.pretrain.attempts import attempt, kept
from tests.pretrain.small_runs import small_config

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]


def test_a_step_is_kept_for_a_queued_child_and_evaluation(data, unbroken, tmp_path):
    parent, child, out = shutil.copytree(unbroken, tmp_path / "a"), tmp_path / "b", tmp_path / "c"
    (site := tmp_path / "site.yaml").write_text("options: [--hold]\n")
    keys = [f"init_from={parent}", "init.step=4", "train.steps=1", "evaluation.tasks=[]"]
    keys += ["train.seq_len=160"]  # the parent's, so that its data can go on
    submit = ["submit", "tiny", f"data.path={data}", f"run_dir={child}", *keys, f"--site={site}"]
    evaluate = ["eval", f"{parent}/checkpoints/step-00000004", "--task=perplexity", f"--out={out}"]
    evaluate += ["--lengths=32", "--samples=1"]

    def holders(run):
        return {(x.step, x.holder.name) for x in read_pins(run)}

    def pruned():
        prune(parent, CheckpointConfig(keep=1), protected_steps(parent))
        return kept(parent)

    assert main([*submit, "--dry-run"]) == 0 and not holders(parent)
    assert main(submit) == main([*evaluate, f"--site={site}"]) == 0
    assert (holders(parent), holders(child)) == ({(4, "b"), (4, "c")}, {(1, "export-1")})
    assert pruned() == ["step-00000004", "step-00000006"]
    assert main(["cancel", str(child)]) == 0
    assert (holders(parent), holders(child)) == ({(4, "c")}, set())

    # Slurm holds the jobs, and their work is done here.
    assert main(submit) == main(evaluate) == 0
    assert holders(parent) == {(4, "b")}
    assert attempt(small_config(data, child, *keys))[0] == [0]
    assert pruned() == ["step-00000006"]
    (settings := tmp_path / "export.json").write_text(
        f'{{"command": "export", "run_dir": "{child}", "step": 1}}'
    )
    assert main(["stage", str(settings)]) == 0 and not holders(child)


def test_the_step_of_a_queued_rewind_is_kept(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    (site := tmp_path / "site.yaml").write_text("options: [--hold]\n")
    keys = [f"run_dir={run}", "evaluation.tasks=[]", "tracking.uri=off", f"--site={site}"]
    assert main(["submit", f"{run}/config.yaml", *keys, "--rewind=4"]) == 0
    prune(run, CheckpointConfig(keep=1), protected_steps(run))
    assert kept(run) == ["step-00000004", "step-00000006"]
    assert main(["cancel", str(run)]) == 0
    prune(run, CheckpointConfig(keep=1), protected_steps(run))
    assert kept(run) == ["step-00000006"]

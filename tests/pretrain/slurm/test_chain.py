"""`submit`, `status`, `cancel` and `doctor --site` on real Slurm."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import ANY

import psutil
import pytest

from data_prep.preparation import tasks
from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.cli.main import main
from pretrain.config.files import shipped
from pretrain.runs.backlog import PendingEvaluation
from pretrain.runs.folder import open_run_folder, read_record
from pretrain.runs.loading import load_config
from pretrain.runs.metrics import append_metrics, last_rows, read_metrics
from pretrain.runs.planned import read_planned
from pretrain.runs.rows import read_rows
from pretrain.slurm.record import Submission
from pretrain.slurm.site import SiteProfile
from pretrain.slurm.status import run_status
from pretrain.slurm.sweep_report import SweepReport
from tests.pretrain.small_runs import (
    SMALL,
    USER_ENCODING,
    assert_same_curve,
    assert_same_state,
    run_to_end,
)
from tests.ranks import on_ranks
from tests.slurm.watching import ending, shown, slurm, until

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]


def jobs_of(run):
    return {entry.label: entry.job_id for entry in Submission.load(run).stages}


def site_with(folder, text):
    (folder / "site.yaml").write_text(shipped("sites")["local"].read_text() + text)
    return f"--site={folder}/site.yaml"


def unbroken(config):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    run_to_end(config)


def test_raw_text_becomes_a_report_through_a_signal_a_requeue_and_a_kill(
    texts, tmp_path, monkeypatch, capsys
):
    """It is submitted from inside another job, from code and a config that then change."""
    folder = tmp_path / "it's 100% $HOME"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(tasks, "MIN_TASK_BYTES", 1)  # so that it is planned as an array
    for name, value in {
        "SLURM_JOB_ID": "9",
        "SLURM_NTASKS": "7",
        "SLURM_CPU_BIND": "none x",
        "RANK": "5",
    }.items():
        monkeypatch.setenv(name, value)
    shutil.copytree(texts, "raw text")
    shutil.copy(USER_ENCODING.rpartition(":")[0], "mine.py")
    Path("my.yaml").write_text(
        "extends: tiny\nrun_dir: run\nmodel.encoding: mine.py:Wobble\nparallel.context: 2\n"
        "data: {path: data, inputs: [raw text], validation_share: 0.2}\ntracking.uri: off\n"
        "evaluation: {tasks: [perplexity], samples: 2, jobs: 2}\ncheckpoint.every: 10\n"
    )
    keys, run = [*SMALL, "train.steps=100"], folder / "run"
    site = site_with(folder, "offline: true\n")
    line = ["submit", "my.yaml", *keys, "evaluation.every=50", site]
    assert main(line) == 0
    jobs, printed = jobs_of(run), capsys.readouterr().out
    assert list(jobs) == ["tokenize", "prepare", "train", "export", "score", "evaluate", "report"]
    assert f"job {jobs['train']}; log: {run}/slurm/train-{jobs['train']}.log" in printed
    assert main(line) == 0
    assert (jobs_of(run), capsys.readouterr().out.count("already queued")) == (jobs, 7)
    assert main([*line, "train.lr=1"]) == 2

    encoding = Path("mine.py").rename("kept.py")
    Path("mine.py").write_text("raise SystemExit(9)")
    for name in ("SLURM_JOB_ID", "SLURM_NTASKS", "SLURM_CPU_BIND", "RANK"):
        monkeypatch.delenv(name)
    train = jobs["train"]

    def training(starts, step):
        def reached():
            assert shown(train)["JobState"] not in ("FAILED", "CANCELLED", "COMPLETED")
            rows = last_rows(run, 1)
            return rows and rows[0]["step"] >= step and len(read_record(run).starts) == starts

        until(reached)

    training(1, 3)
    assert shown(train)["NodeList"] == "node[1-2]"
    slurm("scancel", "--batch", "--signal=USR1", train)
    training(2, 25)
    slurm("scontrol", "requeue", train)
    training(3, 55)
    until(lambda: PendingEvaluation(run, 50).is_saved)
    claim = json.loads(next((run / ".lock").iterdir()).read_text().partition("\n")[0])
    rank = psutil.Process(claim["pid"])
    assert rank.environ()["HF_HUB_OFFLINE"] == "1"
    assert rank.environ()["TRITON_CACHE_DIR"].startswith(rank.cwd())
    assert run_status(run).stages[2].state == "running"
    rank.suspend()  # these few steps would end before a job is queued for one
    evaluation = until(lambda: PendingEvaluation(run, 50).job_id)
    rank.send_signal(signal.SIGKILL)

    assert ending(train) == ("COMPLETED", 3)
    assert ending(jobs["report"]) == ("COMPLETED", 0)
    assert read_record(run).starts[1].step > 0
    keys += [f"model.encoding={encoding.absolute()}:Wobble", "run_dir=unbroken"]
    on_ranks(2, unbroken, load_config("my.yaml", keys))
    assert_same_curve(read_metrics(run), read_metrics(folder / "unbroken"), limit=0)
    assert_same_state(run, folder / "unbroken")
    assert (run / "export-100" / "model.safetensors").exists()
    assert "perplexity by step" in (run / "report.html").read_text()
    assert not [*run.glob("rewound-*"), *run.glob("pins/*")]

    assert ending(evaluation) == ("COMPLETED", 0)
    assert [x.name for x in run.glob("slurm/eval_*.log")] == [f"eval_50-{evaluation}.log"]
    results = list(read_rows(run / "evaluations.jsonl"))
    assert sorted(row["step"] for row in results) == [50] * 3 + [100] * 3
    assert not [*run.glob("checkpoints/step-*050"), *run.glob("export-cache/step-*050-*")]
    by_hand = ["eval", "unbroken", "--task=perplexity", "--samples=2", "--out=by hand", site]
    assert main([*by_hand, "--trust-remote-code", "--skip-impossible"]) == 0
    assert main(by_hand) == 2  # that job is in the queue
    assert ending(jobs_of(Path("by hand"))["evaluate"]) == ("COMPLETED", 0)
    expected = [row["score"] for row in read_rows(Path("by hand/results.jsonl"))]
    assert [row["score"] for row in results if row["step"] == 100] == expected

    assert main(["status", str(run)]) == 0
    status = capsys.readouterr().out
    assert re.search(rf"train +done +{train} +3\n", status)
    assert f"step 100 of 100, loss {read_metrics(run)[-1]['loss']:.4f}" in status
    encoding.rename("mine.py")
    assert main(line) == 0
    assert "queued" not in capsys.readouterr().out


def test_a_users_error_is_not_retried_and_a_new_submit_goes_on(tmp_path, capsys):
    (tmp_path / "raw.jsonl").write_text('{"text": "fine"}\n{broken\n')
    keys = [
        f"data.inputs={tmp_path}/raw.jsonl",
        f"data.path={tmp_path}/data",
        "evaluation.tasks=[]",
    ]
    line = ["submit", "tiny", *keys, f"run_dir={tmp_path}/run"]
    assert main(line) == 0  # with no profile
    jobs = jobs_of(tmp_path / "run")
    assert (ending(jobs["prepare"]), ending(jobs["export"])) == (("FAILED", 0), ("CANCELLED", 0))
    prepare, train, _ = run_status(tmp_path / "run").stages
    assert (prepare.state, train.state) == ("failed", "cancelled")
    assert "raw.jsonl, line 2: broken JSON" in prepare.cause

    assert main([*line, "data.skip_bad=true", site_with(tmp_path, "options: [--hold]\n")]) == 0
    assert ending(jobs_of(tmp_path / "run")["prepare"]) == ("COMPLETED", 0)
    assert main(["cancel", f"{tmp_path}/run"]) == 0
    assert capsys.readouterr().out.count("Cancelled job") == 2
    assert latest_checkpoint(tmp_path / "run") is None


def test_a_sweep_shares_its_preparation_and_cancel_spares_what_others_need(texts, tmp_path, capsys):
    site = site_with(tmp_path, "cpu:\n  options: [--hold]\n")
    other = slurm(
        "sbatch", "--parsable", "--hold", "--job-name=train-seed=0", "--wrap=true"
    ).strip()
    keys = [f"data.inputs={texts}", f"data.path={tmp_path}/data", f"run_dir={tmp_path}/sweep"]
    sweep, line = tmp_path / "sweep", ["sweep", "tiny", *keys, site]
    assert main([*line, "seed=0,1"]) == 0
    first, second = (jobs_of(sweep / f"seed={seed}") for seed in (0, 1))
    report = jobs_of(sweep)["report"]
    assert main([*line, "seed=0,1"]) == 0
    assert jobs_of(sweep) == {"report": report}
    waits_for = re.findall(r"afterany:(\d+)", shown(report)["Dependency"])
    assert set(map(int, waits_for)) == {*first.values(), *second.values()} - {first["prepare"]}
    assert set(first.items()) & set(second.items()) == {("prepare", first["prepare"])}

    def queued():
        return set(map(int, slurm("squeue", "-h", "-t", "PD", "-o", "%F").split()))

    assert main(["cancel", f"{tmp_path}/sweep/seed=0"]) == 0
    assert queued() == {*second.values(), report, int(other)}
    assert main(["cancel", f"{tmp_path}/sweep"]) == 0
    assert queued() == {int(other)}
    slurm("scancel", other)
    capsys.readouterr()
    assert main(["status", str(sweep)]) == 0
    status = capsys.readouterr().out
    assert re.search(rf"\nthe sweep +report +cancelled +{report} .*\n\nRuns: 2 cancelled", status)

    # A grid that grows gets a new last job. It runs though none of the others succeeds.
    assert main([*line, "seed=0,1"]) == 0
    replaced = jobs_of(sweep)["report"]
    assert main([*line, "seed=1,2"]) == 0
    report = jobs_of(sweep)["report"]
    assert ending(replaced) == ("CANCELLED", 0)
    assert shown(report)["Dependency"].count("afterany") == 3 * len(waits_for) / 2
    open_run_folder(read_planned(sweep / "seed=0").config, 0)
    append_metrics(sweep / "seed=0", {"step": 1, "loss": 5.0})
    slurm("scontrol", "release", report)
    slurm("scancel", *{job for run in sweep.glob("seed=*") for job in jobs_of(run).values()})
    assert ending(report) == ("COMPLETED", 0)
    page = (sweep / "report.html").read_text()
    assert "seed=0 has trained 1 of 200 steps" in page
    assert "not started: seed=1; seed=2" in page
    capsys.readouterr()
    assert main(["status", str(sweep), "--json"]) == 0
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert [x["sweep_report"]["state"] for x in lines] == ["done"] * 3
    assert SweepReport(sweep, SiteProfile()).submit().action == "done"
    held = SiteProfile(cpu={"options": ["--hold"]})
    for _ in range(2):  # a page with the old baseline is not done, even after a job for the new
        outcome = SweepReport(sweep, held, sweep / "seed=0").submit()
        assert outcome.action == "queued"
        slurm("scancel", outcome.job_id)


def test_a_sweep_waits_for_data_queued_alone_and_ends_in_one_report(texts, tmp_path, capsys):
    sweep, site = tmp_path / "sweep", site_with(tmp_path, "cpu:\n  options: [--hold]\n")
    keys = ["tiny", *SMALL, f"data.inputs={texts}", f"data.path={tmp_path}/data"]
    keys += [f"run_dir={sweep}", "data.validation_share=0.2", "tracking.uri=off", site]
    assert main(["submit", *keys, "--prepare-only"]) == 0
    (prepare,) = map(int, slurm("squeue", "-h", "-o", "%i").split())
    line = ["sweep", *keys, "model.encoding=rope,alibi", "evaluation.tasks=[perplexity]"]
    line += ["evaluation.samples=2", "evaluation.lengths=[64]"]
    assert main(line) == 0
    replaced = jobs_of(sweep)["report"]
    line += ["--baseline=model.encoding=alibi"]
    assert main(line) == 0
    report = jobs_of(sweep)["report"]
    assert main(line) == 0
    assert jobs_of(sweep) == {"prepare": prepare, "report": report}
    assert ending(replaced) == ("CANCELLED", 0)
    kinds = Counter(x.partition("-")[0] for x in slurm("squeue", "-h", "-o", "%j").split())
    assert kinds == {"prepare": 1, "train": 2, "export": 2, "evaluate": 2, "report": 1}

    def status():
        capsys.readouterr()
        assert main(["status", str(sweep)]) == 0
        return [x.split() for x in capsys.readouterr().out.splitlines()[2:]]

    runs = ["encoding=alibi", "encoding=rope"]
    assert [x[:4] for x in status()[:2]] == [[x, "prepare", "pending", str(prepare)] for x in runs]
    slurm("scontrol", "release", ",".join(slurm("squeue", "-h", "-o", "%i").split()))
    assert ending(report) == ("COMPLETED", 0)
    assert list(sweep.rglob("report.html")) == [sweep / "report.html"]
    assert re.search("Paired differences from [^<]*alibi", (sweep / "report.html").read_text())
    *lines, _, own, _, total = status()
    for name, words in zip(runs, lines, strict=True):
        job, loss = jobs_of(sweep / name)["evaluate"], read_metrics(sweep / name)[-1]["loss"]
        assert " ".join(words) == f"{name} evaluate done {job} step 3 of 3, loss {loss:.4f}"
    assert (own[2:], total) == (["report", "done", str(report)], ["Runs:", "2", "done."])
    assert main(line) == main(["submit", *keys, "--prepare-only"]) == 0
    assert not slurm("squeue", "-h")


def test_each_run_of_a_sweep_shows_that_their_preparation_failed(tmp_path, capsys):
    (tmp_path / "raw.jsonl").write_text('{"text": "fine"}\n{broken\n')
    keys = [f"data.inputs={tmp_path}/raw.jsonl", f"data.path={tmp_path}/data", "seed=0,1"]
    sweep, site = tmp_path / "a sweep", site_with(tmp_path, "cpu:\n  options: [--hold]\n")
    assert main(["sweep", "tiny", *keys, f"run_dir={sweep}", site]) == 0
    prepare = jobs_of(sweep / "seed=1")["prepare"]
    slurm("scontrol", "release", prepare)
    assert ending(prepare) == ("FAILED", 0)
    capsys.readouterr()
    assert main(["status", str(sweep)]) == 0
    status = capsys.readouterr().out
    assert re.findall(rf"\n(\S+) +prepare +failed +{prepare} ", status) == ["seed=0", "seed=1"]
    assert main(shlex.split(status.rpartition(": pretrain ")[2])) == 0
    assert "raw.jsonl, line 2: broken JSON" in capsys.readouterr().out
    assert main(["cancel", str(sweep)]) == 0


def test_data_queued_alone_joins_the_runs_other_jobs(texts, tmp_path, capsys):
    run, site = tmp_path / "run", site_with(tmp_path, "cpu:\n  options: [--hold]\n")

    def submit(name, *words):
        keys = [f"data.sources.{name}.inputs={texts}", f"data.sources.{name}.path={run}-{name}"]
        return main(["submit", "tiny", *keys, f"run_dir={run}", site, *words])

    assert submit("a", "--prepare-only") == submit("a", "--prepare-only") == 0
    (prepare,) = jobs_of(run).values()
    assert [x[:2] for x in run_status(run).stages] == [("prepare-a", "pending")]
    assert submit("a", "--prepare-only", "data.deduplicate=true") == 2
    assert f"job {prepare} is preparing" in capsys.readouterr().err
    assert submit("a") == 0
    jobs = jobs_of(run)
    assert f"afterok:{prepare}" in shown(jobs["train"])["Dependency"]

    assert submit("b", "--prepare-only") == 0
    assert jobs_of(run) == jobs | {"prepare-b": ANY}
    assert submit("a", "train.lr=1") == 2  # the queued settings are still known
    assert main(["cancel", str(run)]) == 0
    assert not slurm("squeue", "-h")


def test_a_run_trained_by_hand_shows_beside_its_preparation(texts, tmp_path):
    keys = [f"data.inputs={texts}", f"data.path={tmp_path}/data", f"run_dir={tmp_path}/run"]
    site = site_with(tmp_path, "cpu:\n  options: [--hold]\n")
    assert main(["submit", "tiny", *keys, site, "--prepare-only"]) == 0
    open_run_folder(load_config("tiny", keys), 0)
    append_metrics(tmp_path / "run", {"step": 1, "loss": 5.0})
    status = run_status(tmp_path / "run")
    assert [x.label for x in status.stages] == ["prepare", "train"]
    assert (status.step, status.last_step) == (1, 200)
    assert main(["cancel", f"{tmp_path}/run"]) == 0


def test_a_sweep_queues_one_training_for_two_evaluations_and_a_cell_behind_it(texts, tmp_path):
    keys = [f"data.inputs={texts}", f"data.path={tmp_path}/data", f"run_dir={tmp_path}/sweep"]
    keys += ["init_from=[],null", "evaluation.length_scale=none,reach"]
    line = ["sweep", "tiny", *keys, site_with(tmp_path, "cpu:\n  options: [--hold]\n")]
    assert main(line) == 0
    child, parent = map(jobs_of, sorted(tmp_path.glob("sweep/init_from=*")))
    assert list(parent) == ["prepare", "train", "export", "evaluate", "evaluate_2"]
    assert len({*parent.values(), *child.values()}) == 9
    assert f"afterok:{parent['train']}" in shown(child["train"])["Dependency"]
    report = jobs_of(tmp_path / "sweep")["report"]
    assert f"afterany:{parent['evaluate_2']}" in shown(report)["Dependency"]
    assert main(line) == 0
    assert [child, parent] == list(map(jobs_of, sorted(tmp_path.glob("sweep/init_from=*"))))
    assert main(["cancel", f"{tmp_path}/sweep"]) == 0


def test_a_run_waits_for_the_one_in_its_init_from(texts, tmp_path, capsys):
    """Neither that run's data nor its checkpoint exists yet."""
    keys = [f"data.path={tmp_path}/data", site_with(tmp_path, "cpu:\n  options: [--hold]\n")]
    parent = ["submit", "tiny", *keys, f"data.inputs={texts}", f"run_dir={tmp_path}/short"]
    child = ["submit", "tiny", *keys, f"init_from={tmp_path}/short", f"run_dir={tmp_path}/long"]
    child += ["train.seq_len=1024", "parallel.context=2"]
    assert main([*parent, "model.encoding=rope+gape"]) == 0
    for key, message in {
        "model.encoding=rope": "has no place for",
        "model.width=64": "model.width was 128 and is 64",
        "init.step=100": "will not keep one",
        f"data.path={tmp_path}/typo": "typo",
    }.items():
        assert main([*child, key]) == 2
        assert message in capsys.readouterr().err
    assert main(child) == main(child) == 0
    first, second = (jobs_of(tmp_path / name)["train"] for name in ("short", "long"))
    assert f"afterok:{first}" in shown(second)["Dependency"]
    frozen = read_planned(tmp_path / "long").config
    assert (frozen.init.step, frozen.model.gape.span) == (200, 256)

    assert main(["cancel", f"{tmp_path}/long"]) == main(["cancel", f"{tmp_path}/short"]) == 0
    assert main(child) == 2
    assert "no job in the queue" in capsys.readouterr().err


def test_a_finished_array_is_not_queued_again_and_other_inputs_are_refused(
    texts, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(tasks, "MIN_TASK_BYTES", 1)
    line = [
        "submit",
        "tiny",
        f"data.inputs={texts}",
        f"data.path={tmp_path}/data",
        f"run_dir={tmp_path}/run",
    ]
    line.append(site_with(tmp_path, "cpu:\n  options: [--hold]\n"))
    assert main(line) == 0
    jobs = jobs_of(tmp_path / "run")
    slurm("scontrol", "release", jobs["tokenize"])
    until(lambda: not slurm("squeue", "-h", "-j", jobs["tokenize"]))
    assert main(line) == 0
    assert jobs_of(tmp_path / "run") == jobs
    assert main([*line, f"run_dir={tmp_path}/other", "data.deduplicate=true"]) == 2
    assert f"job {jobs['prepare']} is preparing" in capsys.readouterr().err
    assert main(["cancel", f"{tmp_path}/run"]) == 0


def test_nothing_is_queued_if_slurm_would_refuse_any_job(texts, tmp_path, capsys):
    keys = [f"data.inputs={texts}", f"data.path={tmp_path}/data", f"run_dir={tmp_path}/run"]
    assert (
        main(
            ["submit", "tiny", *keys, site_with(tmp_path, "gpus_per_node: 4\n"), "parallel.data=8"]
        )
        == 2
    )
    assert "train: sbatch failed" in capsys.readouterr().err
    assert not slurm("squeue", "-h", "-t", "PD,R")


def test_a_dry_runs_script_works_by_hand_and_runs_the_frozen_code(tmp_path):
    code = tmp_path / "code"
    shutil.copytree(Path(tasks.__file__).parents[1], code / "data_prep")
    with (code / "data_prep" / "prepare.py").open("a") as file:
        file.write('\nprint("as submitted")\n')
    raw = tmp_path / 'a "b" $(touch x) `c`\n#SBATCH --hold'
    raw.write_text("some text")
    keys = [f"data.inputs={raw}", f"data.path={tmp_path}/data", f"run_dir={tmp_path}/run"]
    line = [sys.executable, "-P", "-m", "pretrain", "submit", "tiny", *keys, "--dry-run"]
    printed = subprocess.check_output(line, env=os.environ | {"PYTHONPATH": str(code)}, text=True)
    assert not slurm("squeue", "-h", "-t", "PD,R")
    shutil.rmtree(code)
    (tmp_path / "first.sbatch").write_text("#!" + printed.split("#!")[1])
    job = slurm("sbatch", "--parsable", tmp_path / "first.sbatch").strip()
    assert ending(job) == ("COMPLETED", 0)
    assert "as submitted" in (tmp_path / "run" / "slurm" / f"prepare-{job}.log").read_text()
    assert (tmp_path / "data" / "manifest.json").exists()


def test_doctor_checks_a_site(data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    layout = ["tiny", "parallel.context=2", "parallel.context_method=all_to_all", "--site=local"]
    assert main(["doctor", *layout]) == 2
    assert "data.path is not set" in capsys.readouterr().err
    assert main(["doctor", *layout, f"data.path={data}", "train.global_batch=2"]) == 0
    output = capsys.readouterr().out
    assert all(f"{method} over 2" in output for method in ("ring", "all_gather", "all_to_all"))
    assert all(x in output for x in ("bus bandwidth", "off by 0e+00", "imbalance/context is 1."))
    assert re.search(r"20 steps on 2 ranks: [\d,]+ tokens/s, where the plan estimates", output)
    peak, planned = re.search(r"peaks at (\S+) GB; the plan estimates (\S+)", output).groups()
    assert float(peak) == pytest.approx(float(planned), rel=0.3)
    assert not list(tmp_path.iterdir())
    assert main(["doctor", site_with(tmp_path, "setup: [module load nothing]\n")]) == 1
    assert "module: command not found" in capsys.readouterr().out

"""Every way that a job can end, on real Slurm. The jobs run side by side, since each waits."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from slurm_helpers.commands import submit
from slurm_helpers.job import Container, Job
from slurm_helpers.journal import read_journals
from slurm_helpers.script import render

from .watching import ending, slurm, until

pytestmark = pytest.mark.slurm

# On its first start a task waits for a signal, then saves; task 0 takes its time over that.
SAVER = """
import os, pathlib, signal, sys, time
if "SLURM_RESTART_COUNT" not in os.environ:
    signal.pthread_sigmask(signal.SIG_BLOCK, signals := {signal.SIGUSR1, signal.SIGTERM})
    task = os.environ["SLURM_PROCID"]
    pathlib.Path(sys.argv[1], "ready-" + task).write_text(str(os.getpid()))
    received = signal.sigwait(signals)
    time.sleep(3 if task == "0" else 0)
    if helper := os.environ.get("HELPER"):
        time.sleep(3)  # Slurm signals one process after another
        assert ") S " in pathlib.Path("/proc", helper, "stat").read_text(), "the image is gone"
    pathlib.Path(sys.argv[1], "saved-" + task).write_text(received.name)
    sys.exit(75)
"""
# Like Apptainer, it passes signals on to its command, and serves the image from a process in
# another group, which TERM and USR1 end.
APPTAINER = f"""#!{sys.executable}
import os, signal, subprocess, sys
helper = subprocess.Popen(["sleep", "999"], process_group=0)
command = subprocess.Popen(sys.argv[3:], env=os.environ | dict(HELPER=str(helper.pid)))
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: command.send_signal(number))
status = command.wait()
helper.kill()
sys.exit(status)
"""
TIMES_OUT = 'scontrol() {{ (( ++tries > {} )) && command scontrol "$@"; }}; sleep() {{ :; }}'
# Task 1 fails once task 0 can answer the TERM that srun then sends.
ONE_FAILS = """
if (( SLURM_PROCID )); then until [[ -e $1/ready ]]; do sleep 0.1; done; {first}; fi
trap '{other}' TERM; touch "$1/ready"; while :; do sleep 0.1; done
"""
ABORTS = "sleep 3; kill -ABRT $$"  # as NCCL does, some time after it has lost a peer
# The tasks can make files, but write nothing to them.
NO_ROOM = 'srun() { command srun "${@:1:$#-1}" "trap \'\' XFSZ; ulimit -f 0; ${!#}"; }'
SLOW_START = 'mktemp() { (( SLURM_PROCID )) || sleep 999; command mktemp "$@"; }; export -f mktemp'
TWO_NODES = ["--nodes=2", "--ntasks=2"]


class Case:
    def __init__(self, folder, command, options=(), **more):
        folder.mkdir()
        self.folder = folder
        more = {"retries": 1, "progress": folder / "saved-*"} | more
        self.job = Job(
            folder.name, [*command, folder], folder / "job", [*TWO_NODES, *options], **more
        )
        self.id = submit(render(self.job))
        self.dependent = submit(render(Job("after", ["true"], folder / "after")), [self.id])

    def ready(self):
        until(lambda: sum(x.stat().st_size > 0 for x in self.folder.glob("ready-*")) == 2)
        return self.id

    def terminate_tasks(self):
        """As proctrack/cgroup does, which signals only slurmstepd's own children."""
        self.ready()
        for path in self.folder.glob("ready-*"):
            parents = psutil.Process(int(path.read_text())).parents()
            task = next(x for x in parents if x.parent().name().startswith("slurmstepd"))
            os.kill(task.pid, signal.SIGTERM)

    def saved(self):
        return [path.read_text() for path in self.folder.glob("saved-*")]

    def journal(self):
        (journal,) = read_journals(self.job.files, self.id)
        return journal


@pytest.fixture(scope="module")
def cases(cluster, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("endings"), {}

    def add(name, code=None, *options, **more):
        command = ["bash", "-c", code, "bash"] if code else [sys.executable, "-c", SAVER]
        cases[name] = Case(folder / name, command, options, **more)
        return cases[name]

    # Alone at first, since whatever runs now is preempted.
    add("preempted").ready()
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "-o/dev/null", "--wrap=true")
    ending(cases["preempted"].id)

    # Slurm looks at time limits every 30 s, and sends the warning up to a minute early.
    add("time-limit", None, "--time=30", warning=30 * 60 - 40)
    add("crash", "exit 1", retries=2)
    add("one-crashes", ONE_FAILS.format(first="exit 3", other="exit 143"), retries=0)
    add("one-is-killed", ONE_FAILS.format(first="kill -9 $$", other="exit 143"), retries=0)
    add("error-then-abort", ONE_FAILS.format(first="exit 3", other=ABORTS), retries=0)
    add("full-disk", "exit 75", retries=0, setup=[NO_ROOM])
    add("crash-then-save", ONE_FAILS.format(first="exit 3", other="exit 75"), retries=0)
    add("crash-then-refusal", ONE_FAILS.format(first="exit 3", other="exit 2"))
    add("one-cannot-unpack", "sleep 999", retries=0, archive=Path("none"), setup=[SLOW_START])
    add("always-interrupted", "exit 75")
    add("killed", "[[ $SLURM_RESTART_COUNT ]] || { (( SLURM_PROCID )) && kill -9 $$; sleep 999; }")
    add("progress", 'n=${SLURM_RESTART_COUNT:-0}; touch "$1/saved-$n"; (( n == 2 ))')
    add("refused", "(( SLURM_PROCID )) && exit 2; sleep 999")
    add("setup", "true", setup=["true", "module-that-is-not-there", "true"])
    slurm("scancel", add("cancelled").ready())
    slurm("scontrol", "requeue", add("requeued").ready())
    slurm("scancel", "--signal=TERM", add("grace").ready())  # as preemption with GraceTime does
    add("cgroup").terminate_tasks()

    add("slow-controller", "[[ $SLURM_RESTART_COUNT ]]", setup=[TIMES_OUT.format(2)])
    add("no-controller", "exit 75", setup=[TIMES_OUT.format(99)])
    add(
        "late-answer",
        "[[ $SLURM_RESTART_COUNT ]]",
        setup=['scontrol() { ! command scontrol "$@"; }'],
    )

    (folder / "apptainer").write_text(APPTAINER)
    (folder / "apptainer").chmod(0o755)
    inside = {"container": Container("apptainer", "image.sif"), "setup": [f"PATH={folder}:$PATH"]}
    slurm("scancel", "--batch", "--signal=USR1", add("image-warned", **inside).ready())
    add("image-cgroup", **inside).terminate_tasks()
    slurm("scancel", "--signal=TERM", add("image-lost", **inside).ready())
    return cases


@pytest.mark.parametrize(
    ("name", "received"),
    [
        *((name, "TERM") for name in ("preempted", "requeued", "grace", "cgroup", "image-cgroup")),
        *((name, "USR1") for name in ("time-limit", "image-warned")),
    ],
)
def test_s1_every_task_saves_and_the_job_is_requeued_once(cases, name, received):
    case = cases[name]
    assert ending(case.id) == ("COMPLETED", 1)
    assert case.saved() == [f"SIG{received}"] * 2
    assert ending(case.dependent) == ("COMPLETED", 0)
    assert case.journal()[1:3] == (1, "completed")


@pytest.mark.parametrize(
    ("name", "restarts", "event", "status"),
    [
        ("crash", 2, "gave-up", 1),
        ("one-crashes", 0, "gave-up", 3),
        ("one-is-killed", 0, "gave-up", 128 + signal.SIGKILL),
        ("error-then-abort", 0, "gave-up", 3),
        ("full-disk", 0, "gave-up", 75),
        ("crash-then-save", 0, "gave-up", 3),
        ("crash-then-refusal", 0, "refused", 2),
        ("one-cannot-unpack", 0, "gave-up", 1),
        ("always-interrupted", 1, "gave-up", 75),
        ("refused", 0, "refused", 2),
        ("no-controller", 0, "not-requeued", 75),
        ("setup", 0, "setup-failed", 127),
    ],
)
def test_s4_retries_are_bounded_and_dependents_are_cancelled(cases, name, restarts, event, status):
    case = cases[name]
    assert ending(case.id) == ("FAILED", restarts)
    assert ending(case.dependent) == ("CANCELLED", 0)
    assert case.journal()[1:] == (restarts, event, status)
    assert case.journal().failed


def test_a_killed_task_ends_the_others_and_is_retried(cases):
    assert ending(cases["killed"].id) == ("COMPLETED", 1)
    assert " Killed " in cases["killed"].journal().log.read_text()  # bash's line, with the pid


@pytest.mark.parametrize("name", ["slow-controller", "late-answer"])
def test_a_requeue_that_times_out_is_made_once(cases, name):
    assert ending(cases[name].id) == ("COMPLETED", 1)
    assert "not-requeued" not in cases[name].journal().log.with_suffix(".journal").read_text()


def test_a_job_whose_image_goes_with_the_term_is_still_requeued(cases):
    """This Slurm signals every process of a task."""
    assert ending(cases["image-lost"].id) == ("COMPLETED", 1)
    assert cases["image-lost"].saved() == []


def test_progress_renews_the_retries(cases):
    assert ending(cases["progress"].id) == ("COMPLETED", 2)


def test_a_cancelled_job_saves_and_is_not_retried(cases):
    case = cases["cancelled"]
    assert ending(case.id) == ("CANCELLED", 0)
    assert case.saved() == ["SIGTERM"] * 2
    assert ending(case.dependent) == ("CANCELLED", 0)
    assert case.journal().event == "terminated"


def test_a_crash_of_an_arrays_last_task_requeues_it_alone(cluster, tmp_path):
    """That task has the whole array's job id."""
    code = f"cd {tmp_path}; if (( SLURM_ARRAY_TASK_ID )); then "
    code += "[[ $SLURM_RESTART_COUNT ]] && touch go; else until [[ -e go ]]; do sleep 0.2; done; fi"
    job_id = submit(render(Job("array", ["bash", "-c", code], tmp_path / "job", array=2)))
    until(lambda: [x.event for x in read_journals(tmp_path / "job", job_id)] == ["completed"] * 2)
    assert [x.restarts for x in read_journals(tmp_path / "job", job_id)] == [0, 1]

"""Write a job as a plain sbatch script, which needs nothing of this package to run."""

import re
from collections.abc import Iterator, Mapping

from .errors import SlurmError
from .job import CARRIER, REFUSED, RESUME_ME, Job
from .quoting import directive, shell_word

# The script relies on these, so a job's own options may not set them.
OWN_OPTIONS = (
    *("--job-name", "--output", "--error", "--open-mode", "--array", "--signal", "--requeue"),
    *("--no-requeue", "--dependency", "--kill-on-invalid-dep", "--wrap", "--wait", "--clusters"),
)

_START = """\
export journal={files}-{id}.journal
export exits=$journal.${{SLURM_RESTART_COUNT:-0}}
note() {{ echo "$*" >> "$journal" || exit 1; }}
note started "${{SLURM_RESTART_COUNT:-0}}"
# Polled, since a signal ends `wait` early, and bash then loses a status that came with it.
outlast() {{
    while kill -0 "$1" 2> /dev/null; do command sleep 0.2; done
    wait "$1"
    status=$?
    if (( status > 128 )); then wait "$1"; status=$?; fi  # that may have been our own signal
}}

# USR1 warns of the time limit. The tasks get the warning as a line of input, since Slurm may
# send a signal to all their processes, and those that serve a container's files would die of it.
exec {{warnings}}<> <(:)
warned= terminated=
trap 'warned=yes; echo >&"$warnings"' USR1
trap 'terminated=yes' TERM  # Slurm is cancelling or requeueing the job"""

_SETUP = """\
trap 'note setup-failed $?' EXIT
set -e
{lines}
set +e
trap - EXIT"""

_TASK = """\
task() {{
    folder=$(mktemp -d "${{TMPDIR:-/tmp}}/job-$SLURM_JOB_ID.XXXXXX") && cd "$folder" || return 1
    trap 'rm -rf "$folder"' EXIT
{lines} &
    child=$! terminated=
    # By default Slurm signals only this shell, and it is the command that must save.
    trap 'kill -USR1 "$child" 2> /dev/null' USR1
    trap 'terminated=yes; kill -TERM "$child" 2> /dev/null' TERM
    {{ read -r && kill -USR1 "$child"; }} <&0 &> /dev/null &
    outlast "$child"
    kill $! 2> /dev/null
    if [[ $terminated ]] && (( status > 128 )); then status=143; fi  # whichever signal ended it
    return "$status"
}}
# srun may report the status of a task that it killed itself, so each task leaves its own.
leave() {{
    if (( $1 )); then : > "$exits.$1"; fi  # in the name, since the disk may be full
    exit $(( $1 == {resume} ? 0 : $1 ))  # the others may still be saving
}}
{srun} bash -c "$(declare -f outlast task leave); task; leave \\$?" <&"$warnings" &
outlast $!"""

_END = """\
# One task's end brings down the others, so the likeliest cause wins. From least to most likely:
# TERM, a save, an error, another signal, a refusal. A status listed twice counts the first time.
for cause in 143 {resume} 1 {{3..255}} {refused}; do
    if [[ -e $exits.$cause ]]; then status=$cause; rm -f "$exits.$cause"; fi
done
if (( status == 0 )); then note completed; exit 0; fi
if [[ $terminated ]]; then note terminated "$status"; exit "$status"; fi
if (( status == {refused} )); then note refused "$status"; exit "$status"; fi

if [[ $warned ]] || (( status == {resume} )); then event=interrupted; else event=crashed; fi
progress={progress}
note "$event" "$status" "at $progress"
if (( $(grep -c " at $progress$" "$journal") > {retries} )); then
    note gave-up "$status"
    exit "$status"
fi
# A busy controller may time out. TERM says that it has requeued the job after all, or cancelled it.
for pause in 1 2 4 8 15 30 60 1; do
    if scontrol requeue Incomplete "{id}" || [[ $terminated ]]; then exit "$status"; fi
    sleep "$pause" & wait $!
    if [[ $terminated ]]; then exit "$status"; fi
done
note not-requeued "$status"
exit "$status\""""


def render(job: Job) -> str:
    statuses = {"refused": REFUSED, "resume": RESUME_ME}
    job_id = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" if job.array else "$SLURM_JOB_ID"
    task = "\n".join(f"    {line}" for line in _task_lines(job))
    setup = "\n".join(_setup_lines(job))
    paragraphs = (
        "\n".join(["#!/bin/bash", *map(directive, _options(job))]),
        _START.format(files=shell_word(job.files), id=job_id),
        _SETUP.format(lines=setup) if setup else "",
        "\n".join(_exports(job.environment)),
        _TASK.format(lines=task, srun=" ".join(map(shell_word, _srun(job))), **statuses),
        _END.format(id=job_id, progress=_progress(job), retries=job.retries, **statuses),
    )
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _options(job: Job) -> Iterator[str]:
    yield f"--job-name={job.name}"
    for option in job.options:
        name = option.partition("=")[0]
        if len(name) > 2 and any(own.startswith(name) for own in OWN_OPTIONS):  # or short for one
            raise SlurmError(f"{option} would undo an option that the script sets; remove it")
        if name == "--export" and job.secrets:
            option = _exporting_secrets(option, job)
        yield option
    if job.cluster:
        yield f"--clusters={job.cluster}"
    if job.array:
        yield f"--array=0-{job.array - 1}"
    yield f"--output={str(job.files).replace('%', '%%')}-{'%A_%a' if job.array else '%j'}.log"
    yield from ("--open-mode=append", "--requeue", "--kill-on-invalid-dep=yes")
    yield f"--signal=B:USR1@{job.warning}"


def _exporting_secrets(option: str, job: Job) -> str:
    """Widen an `--export` that limits the job's variables, so that its secrets get through."""
    listed = [x for x in option.partition("=")[2].split(",") if x.upper() not in ("NONE", "NIL")]
    names = [prefix + name for name in job.secrets for prefix in (CARRIER, "")]
    return option if "ALL" in map(str.upper, listed) else f"--export={','.join(listed + names)}"


def _setup_lines(job: Job) -> Iterator[str]:
    """The site's set-up, and the secrets. Queued by hand, each comes from its own variable."""
    for name in map(_variable, job.secrets):
        missing = f"${{{name}?export it before sbatch, since this script does not hold it}}"
        yield f'export {CARRIER}{name}="${{{CARRIER}{name}-{missing}}}"'
    yield from job.setup
    if job.secrets:
        yield "set +x  # a trace would put secrets in the log"
    yield from (f'export {name}="${CARRIER}{name}"' for name in job.secrets)


def _exports(environment: Mapping[str, str]) -> Iterator[str]:
    return (f"export {_variable(name)}={shell_word(x)}" for name, x in environment.items())


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise SlurmError(f"{name!r} cannot name a variable; use letters, digits and _")
    return name


def _task_lines(job: Job) -> Iterator[str]:
    if job.archive:
        yield f"tar -xzf - < {shell_word(job.archive)} || return 1"
    yield from _exports(job.task_environment)
    yield " ".join(map(shell_word, job.command))


def _srun(job: Job) -> Iterator[str]:
    yield from ("srun", "--export=ALL", "--input=all", "--kill-on-bad-exit=1", "--wait=0")
    # In Slurm 22.05, srun does not inherit this one from sbatch.
    yield from (option for option in job.options if option.startswith("--cpus-per-task="))
    container = job.container
    if container is None:
        return
    if container.runtime == "pyxis":
        yield f"--container-image={container.image}"
        if container.mounts:
            pairs = (mount if ":" in mount else f"{mount}:{mount}" for mount in container.mounts)
            yield f"--container-mounts={','.join(pairs)}"
        if names := [*job.environment, *job.secrets]:  # or the image's values would win
            yield f"--container-env={','.join(names)}"
    else:
        yield from ("apptainer", "exec", *(["--nv"] if container.gpus else []))
        yield from (f"--bind={mount}" for mount in container.mounts)
        yield container.image


def _progress(job: Job) -> str:
    if job.progress is None:
        return "0"
    folder = shell_word(f"{job.progress.parent}/")
    tests = " -o ".join(f"-name {shell_word(pattern)}" for pattern in job.progress.name.split("|"))
    names = rf"find {folder} -maxdepth 2 \( {tests} \) -printf '%f %s\n' 2> /dev/null"
    return f"$({names} | sort | cksum | cut -d ' ' -f 1)"

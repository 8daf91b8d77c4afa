"""The functions that `pretrain` exports. docs/python.md describes them.

All but `load_config` run their command's job in a new process. So they cannot differ from it, and
the caller's interpreter keeps its signal handlers, its environment and its torch.
"""

import json
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrain.errors import RankError, UserError

if TYPE_CHECKING:
    from pretrain.config import Config
    from pretrain.jobs import Job

_Path = str | os.PathLike[str]
_Number = int | str  # such as "64k"
_LEAVE_NO_RESULT = ("part", "site", "dry_run")
_LAST_CHARACTERS = 4000  # of the output, for a failure that left no message


def load_config(source: _Path, overrides: Mapping[str, Any] | None = None) -> "Config":
    """Read a preset or a YAML file. `overrides` are by dotted key: `{"train.seq_len": "64k"}`."""
    from pretrain.config.redaction import redacted
    from pretrain.config.run import flattened
    from pretrain.runs.loading import load_config

    if not isinstance(overrides, Mapping | None):
        raise UserError('overrides must be a dict, as in {"train.lr": 3e-4}')
    if not isinstance(source, str | os.PathLike):
        raise UserError('give a preset or a file first, as in load_config("tiny", {...})')
    words = [f"{key}={_text(value)}" for key, value in flattened(dict(overrides or {})).items()]
    try:
        return load_config(os.fspath(source), words)
    except UserError as error:
        raise UserError(redacted(str(error)).replace("the command line: ", "overrides: ")) from None
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}") from None


def train(
    config: "Config", *, change: bool = False, rewind: _Number | None = None
) -> list[dict[str, Any]]:
    """Train or resume, as `pretrain train`. Return the run's metrics, a row for each step."""
    from pretrain.config import Config
    from pretrain.config.flags import from_flags
    from pretrain.config.parsing import checked_again
    from pretrain.config.steering import Steering
    from pretrain.jobs import Train
    from pretrain.runs.metrics import METRICS, read_metrics

    if not isinstance(config, Config):
        raise UserError("train takes what pretrain.load_config returns; call that first")
    steering = from_flags(Steering, change=change, rewind=rewind)
    _run(Train(config=(config := checked_again(config)), steering=steering))
    return read_metrics(config.run_dir) if (config.run_dir / METRICS).exists() else []


def export(
    run: _Path, *, out: _Path, step: _Number | Sequence[_Number] | None = None, **options: Any
) -> Path:
    """Write a Hugging Face folder, as `pretrain export`, and return it. Steps are averaged.

    `options` are the command's other flags, as in `dtype="bfloat16"`.
    """
    from pretrain.config.flags import from_flags
    from pretrain.jobs import Export

    job = from_flags(Export, source=_path(run), out=_path(out), step=step, **_returning(options))
    _run(job)
    return job.out.absolute()


def evaluate(
    model: _Path,
    *,
    out: _Path,
    tasks: str | Sequence[str],
    lengths: _Number | Sequence[_Number] = (),
    decoders: str | Sequence[str] = (),
    **options: Any,
) -> list[dict[str, Any]]:
    """Score a run, an export or a Hugging Face model, as `pretrain eval`. Return all of `out`'s.

    `options` are the command's other flags, as in `samples=20`.
    """
    from pretrain.config.flags import several
    from pretrain.evaluation.store import RESULTS
    from pretrain.jobs import Evaluate
    from pretrain.runs.rows import read_rows

    options = _returning(options) | {"lengths": lengths, "decoders": several(decoders)}
    job = Evaluate.from_flags(model=_path(model), out=_path(out), tasks=tasks, **options)
    _run(job)
    return list(read_rows(job.out / RESULTS))


def write_report(
    runs: _Path | Sequence[_Path] | Mapping[str, _Path | Sequence[_Path]],
    *,
    out: _Path = "report.html",
    baseline: _Path | None = None,
) -> Path:
    """Write one page that compares runs, as `pretrain report`, and return it.

    `runs` may be a dict that names them, as in `{"RoPE": "runs/rope"}`.
    """
    from pretrain.config.flags import several
    from pretrain.jobs import Report

    named = [(str(x), runs[x]) for x in runs] if isinstance(runs, Mapping) else [(None, runs)]
    folders = [(name, _path(path)) for name, paths in named for path in several(paths)]
    job = Report.from_flags(folders, out=_path(out), baseline=baseline and _path(baseline))
    _run(job)
    return job.out.absolute()


def _run(job: "Job") -> None:
    """Run it in a child. An interrupt reaches that as Ctrl-C, and is raised once it has ended."""
    from pretrain.processes import Child

    printed, interrupted = "", False

    def show(text: str) -> None:
        nonlocal printed
        printed = (printed + text)[-_LAST_CHARACTERS:]
        print(text, end="", file=sys.stderr, flush=True)  # a notebook shows this under the cell

    with Child(job.run, output=show, when_orphaned=signal.SIGINT) as child:
        while True:
            try:
                child.wait()
                break
            except KeyboardInterrupt:
                interrupted = True
                child.send_signal(signal.SIGINT)
        error = child.error(f"`pretrain {job.command}`")
    if interrupted:
        raise KeyboardInterrupt
    if isinstance(error, RankError) and not child.failure:
        raise RankError(f"{error}:\n{printed.strip()}")
    if error:
        raise error


def _path(path: _Path) -> str:
    """Expand `~`, as a shell would."""
    return os.path.expanduser(path)


def _text(value: Any) -> str:
    """Spell a value as an override is typed."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's
    if isinstance(value, list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "null" if value is None else str(value)


def _returning(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options, or refuse one that would leave no result to return."""
    if name := next((x for x in _LEAVE_NO_RESULT if x in options), None):
        raise UserError(f"{name} would leave no result to return; use the command for that")
    return options

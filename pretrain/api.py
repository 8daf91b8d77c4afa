"""The functions that `pretrain` exports. docs/python.md describes them.

All but `load_config` run their command in a new process. So they cannot differ from it, and the
caller's interpreter keeps its signal handlers, its environment and its torch.
"""

import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrain.cli.calling import call
from pretrain.errors import UserError

if TYPE_CHECKING:
    from pretrain.config import Config

_Path = str | os.PathLike[str]
_Number = int | str  # such as "64k"
_LEAVE_NO_RESULT = ("help", "part", "site", "dry_run")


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
    import yaml

    from pretrain.config import Config
    from pretrain.runs.metrics import METRICS, read_metrics

    if not isinstance(config, Config):
        raise UserError("train takes what pretrain.load_config returns; call that first")
    # Only this user can read it, since a tracking URI may hold a password.
    with tempfile.NamedTemporaryFile("w", prefix="config-", suffix=".yaml") as file:
        yaml.safe_dump(config.model_dump(mode="json", warnings=False), file, sort_keys=False)
        file.flush()
        try:
            call(["train", *_flags({"change": change, "rewind": rewind}), file.name])
        except UserError as error:  # the user has never seen that file
            raise UserError(re.sub(rf"{re.escape(file.name)}(:\d+)?: ", "", str(error))) from None
    run_dir = Path(config.run_dir).expanduser()
    return read_metrics(run_dir) if (run_dir / METRICS).exists() else []


def export(
    run: _Path, *, out: _Path, step: _Number | Sequence[_Number] | None = None, **options: Any
) -> Path:
    """Write a Hugging Face folder, as `pretrain export`, and return it. Steps are averaged.

    `options` are the command's other flags, as in `dtype="bfloat16"`.
    """
    out = _path(out)
    steps = None if step is None else ",".join(map(str, _several(step)))
    call(["export", *_flags(options | {"out": out, "step": steps}), "--", _path(run)])
    return Path(out).absolute()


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
    from pretrain.evaluation.store import RESULTS
    from pretrain.runs.rows import read_rows

    out, name = _path(out), _path(model)
    flags = _flags(options | {"out": out}) + [f"--task={x}" for x in _several(tasks)]
    flags += [f"--decoder={x}" for x in _several(decoders)]
    flags += [f"--lengths={','.join(map(str, _several(lengths)))}"]
    # No `--` here: with several devices, the command adds a flag to its own words.
    call(["eval", f"./{name}" if name.startswith("-") else name, *flags])
    return list(read_rows(Path(out) / RESULTS))


def write_report(
    runs: _Path | Sequence[_Path], *, out: _Path = "report.html", baseline: _Path | None = None
) -> Path:
    """Write one page that compares runs, as `pretrain report`, and return it."""
    out = _path(out)
    flags = _flags({"out": out, "baseline": baseline and _path(baseline)})
    call(["report", *flags, "--", *map(_path, _several(runs))])
    return Path(out).absolute()


def _path(path: _Path) -> str:
    """As a shell would pass it."""
    return os.path.expanduser(path)


def _text(value: Any) -> str:
    """As an override is typed."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's
    if isinstance(value, list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "null" if value is None else str(value)


def _several(value: Any) -> list[Any]:
    if value is None:
        return []
    return [value] if isinstance(value, str) or not hasattr(value, "__iter__") else list(value)


def _flags(options: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        if name in _LEAVE_NO_RESULT:
            raise UserError(f"{name} would leave no result to return; use the command for that")
        if isinstance(value, list | tuple | set | dict):
            raise UserError(f"{name} takes one value, and got {value!r}")
        if value is not None and value is not False:
            flag = "--" + name.replace("_", "-")
            flags.append(flag if value is True else f"{flag}={value}")
    return flags

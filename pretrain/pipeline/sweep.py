"""A grid of configs, each in a folder of its own under the config's `run_dir`."""

import itertools
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from pretrain.config import Config
from pretrain.config.redaction import redacted, redacted_override
from pretrain.config.run import INCIDENTAL, UNTRAINED, experiment_settings
from pretrain.config.task_names import FILES
from pretrain.errors import UserError
from pretrain.runs.evaluations import variant
from pretrain.runs.folder import IDENTITY, SETTINGS
from pretrain.runs.loading import load_config
from pretrain.runs.planned import expecting
from pretrain.tracking.address import choose_address, default_address

from .parent import planned_run

MOST_RUNS = 1000


def expand(
    source: str, overrides: Sequence[str], on_one_machine: bool
) -> tuple[Path, list[Config]]:
    """The sweep's folder and its cells. Those that differ only in evaluation share a `run_dir`.

    A cell comes after the one that it starts from.
    """
    base, points = _grid(source, overrides)
    folder, shared = base.run_dir, [f"tracking.group={base.tracking.group or base.run_dir.name}"]
    if (folder / IDENTITY).exists():
        raise UserError(f"{folder} holds a run; give the sweep another run_dir")
    # One SQLite store is safe for the runs of one machine, and for no more.
    if on_one_machine and choose_address(folder, base.tracking.uri) == default_address(folder):
        shared.append(f"tracking.uri={default_address(folder).uri}")
    existing = {
        path.parent: experiment_settings(yaml.safe_load(path.read_bytes()))
        for path in sorted(folder.glob(f"*/{SETTINGS}"))
    }

    def load(point: Sequence[str], run: Path) -> Config:
        keys = [*shared, *point, f"run_dir={run}"]
        config = load_config(source, keys, min(existing, default=None))
        if run in existing:
            _check_unchanged(run, existing[run], experiment_settings(config.record()))
        return config

    common, given = set(points[0]).intersection(*points), {"seed", *map(_key, overrides)}
    cells: list[Config] = []
    trainings: dict[frozenset[str], Config] = {}
    for point in sorted(points, key=lambda point: any(map(_is_reference, point))):
        training, varying = _training(point), [x for x in point if x not in common]
        keys = [x for x in point if not _is_reference(x)]
        if parent := _parent(point, given, common, trainings):
            step = parent.train.last_step if base.init.step is None else base.init.step
            keys = [f"init.step={step}", *keys, f"init_from={parent.run_dir}"]
        with expecting([planned_run(parent)] if parent else []):
            is_own = _follows_training(point, base)  # `every` is the work of the training itself
            if not is_own and training in trainings and not trainings[training].evaluation.every:
                config = load(keys, trainings[training].run_dir)
            else:
                varying = varying if is_own else [x for x in varying if not _is_evaluation(x)]
                config = load(keys, run := _folder(folder, varying))
                if run not in existing and not any(map(_is_incidental, varying)):
                    # A grid that has grown names its runs by more keys, and must find the old ones.
                    ours = experiment_settings(config.record())
                    alike = (x for x, its in existing.items() if not _first_change(its, ours))
                    config.run_dir = next(alike, run)
        if _stretches_no_rope(config, given):
            continue
        trainings.setdefault(training, config)
        if any(x.run_dir == config.run_dir and not _share_training(x, config) for x in cells):
            raise UserError(f"two runs would share {config.run_dir}; give values with other names")
        if config not in cells:
            cells.append(config)
    for run_cells in by_run(cells):
        _warn_of_hidden_results(run_cells)
    return folder, cells


def _stretches_no_rope(config: Config, given: set[str]) -> bool:
    """Whether a cell would stretch RoPE in a model that the command line has left with none."""
    stretches = config.evaluation.rope_scaling and "evaluation.rope_scaling" not in given
    return bool(stretches) and "rope" not in config.model.sections and "model.encoding" in given


def by_run(cells: Sequence[Config]) -> list[list[Config]]:
    runs: dict[Path, list[Config]] = {}
    for cell in cells:
        runs.setdefault(cell.run_dir, []).append(cell)
    return list(runs.values())


def find_baseline(text: str, runs: Sequence[Path]) -> Path:
    """The run that `--baseline` names: by its folder, or by the keys in that folder's name.

    The seed may be left out, since the report takes a run with all of its seeds.
    """

    def unseeded(run: Path) -> list[str]:
        return [x for x in run.name.split(",") if not x.startswith("seed=")]

    path, keys = Path(os.path.expanduser(text)).resolve(), set(map(_label, _split(text)))
    found = [x for x in runs if x.resolve() == path or x.name == text] or [
        x for x in runs if keys in (set(x.name.split(",")), set(unseeded(x)))
    ]
    if not found:
        names = dict.fromkeys(",".join(unseeded(run)) or run.name for run in runs)
        raise UserError(
            f"--baseline {redacted(text)} is not a run of the sweep; give one of: {' '.join(names)}"
        )
    return found[0]


def _grid(source: str, overrides: Sequence[str]) -> tuple[Config, list[tuple[str, ...]]]:
    """The base config, and each cell's overrides: the `sweep` rows times the command line's."""
    axes = [_axis(override) for override in overrides]
    base = load_config(source, [axis[0] for axis in axes if not _is_reference(axis[0])])
    given = {_key(override) for override in overrides}
    rows = [[_axis(x) for x in _words(row) if _key(x) not in given] for row in base.sweep]
    grids = (itertools.product(*row, *axes) for row in rows or [[]])
    points = list(dict.fromkeys(itertools.islice(itertools.chain(*grids), MOST_RUNS + 1)))
    if len(points) > MOST_RUNS:
        raise UserError(f"the grid has over {MOST_RUNS:,} runs; give fewer values")
    if len({x for point in points for x in point if _key(x) == "run_dir"}) > 1:
        raise UserError("run_dir is the sweep's folder; give it one value")
    return base, points


def _words(row: str) -> list[str]:
    try:
        return shlex.split(row)
    except ValueError as error:
        raise UserError(f"a row of `sweep` cannot be split into keys ({error}); mend it") from None


def _parent(
    point: Sequence[str],
    inherited: set[str],
    common: set[str],
    trainings: dict[frozenset[str], Config],
) -> Config | None:
    """The cell that `init_from=[KEY=VALUE,...]` names. The `inherited` keys are as in `point`."""
    if not (reference := next(filter(_is_reference, point), None)):
        return None
    named = _split(reference.partition("=")[2][1:-1])
    own = [x for x in point if _key(x) in inherited and x != reference]
    wanted = _training([*own, *filter(None, map(str.strip, named))])
    if wanted not in trainings:
        keys = " ".join(sorted(wanted - common)) or "the command line's keys"
        raise UserError(f"{reference}: no cell sets just {keys}; add one, or name another's keys")
    return trainings[wanted]


def _training(point: Sequence[str]) -> frozenset[str]:
    """The overrides that decide a cell's training: all but those of its evaluation."""
    last = {_key(x): x for x in point if not _is_evaluation(x)}
    return frozenset(last.values()) - {"init_from=", "init_from=null"}


def _share_training(first: Config, second: Config) -> bool:
    if first.evaluation.every or second.evaluation.every:
        return first == second
    return first.model_copy(update={"evaluation": second.evaluation}) == second


def _follows_training(point: Sequence[str], base: Config) -> bool:
    stated = [x.partition("=")[2] for x in point if _key(x) == "evaluation.every"]
    return stated[-1] not in ("", "null") if stated else bool(base.evaluation.every)


def _warn_of_hidden_results(cells: list[Config]) -> None:
    """Warn of evaluations that the report cannot tell apart by task, length and variant."""
    for first, second in itertools.combinations((x.evaluation for x in cells), 2):
        variants = {variant(x.model_dump() | {"decoder": ""}) for x in (first, second)}
        tasks = set(first.tasks) & set(second.tasks)
        meet = first.lengths == second.lengths or set(first.lengths) & set(second.lengths)
        keys = [*FILES, "corpus"] if tasks else []
        keys += ["seed", "samples", "dtype"] if tasks and meet and len(variants) == 1 else []
        keys += ["lengths"] if "perplexity" in tasks else []
        if key := next((x for x in keys if getattr(first, x) != getattr(second, x)), None):
            run = shlex.quote(str(cells[0].run_dir))
            print(
                f"warning: the report shows only the last of the evaluations that differ in "
                f"evaluation.{key}. To compare them: pretrain report {run}/evaluation-*",
                file=sys.stderr,
            )
            return


def _is_reference(override: str) -> bool:
    return override.startswith("init_from=[") and override.endswith("]")


def _is_evaluation(override: str) -> bool:
    return override.startswith("evaluation.")


def _is_incidental(override: str) -> bool:
    return override.startswith((*INCIDENTAL, *UNTRAINED))


def _folder(sweep: Path, varying: Sequence[str]) -> Path:
    """A run's folder, named after the keys that set it apart, without their secrets."""
    return sweep / (",".join(_label(_without_secrets(x)) for x in varying) or "run")


def _without_secrets(override: str) -> str:
    key, _, value = override.partition("=")
    if key == "tracking.uri" and value not in ("", "null"):
        address = choose_address(Path(), value)
        return f"{key}={address.shown}" if address and address.secrets else override
    return redacted_override(override)


def _check_unchanged(run: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    if key := _first_change(before, now):
        raise UserError(f"{run} was trained with another {key}; give the sweep another run_dir")
    for key in UNTRAINED:
        if before[key] != now[key]:
            print(
                f"warning: {run} began with another {key}, and what is finished keeps it; "
                f"to score it with this one, set evaluation.{key.partition('.')[2]}",
                file=sys.stderr,
            )


def _first_change(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    as_prepared = {key for key in now if key.endswith(".inputs") and now[key] == []}
    keys = (key for key in now | before if key not in (*UNTRAINED, *as_prepared))
    return next((key for key in keys if now.get(key) != before.get(key)), None)


def _axis(override: str) -> list[str]:
    """Split `key=a,b` into two overrides. A comma inside [ ] belongs to a list."""
    key, equals, values = override.partition("=")
    return [f"{key}{equals}{value}" for value in _split(values)]


def _split(values: str) -> list[str]:
    parts = [""]
    for piece in values.split(","):
        if parts[-1].count("[") > parts[-1].count("]"):
            parts[-1] += f",{piece}"
        else:
            parts.append(piece)
    return parts[1:]


def _key(override: str) -> str:
    return override.partition("=")[0]


def _label(override: str) -> str:
    key, _, value = override.partition("=")
    if _is_reference(override):
        value = "_".join(map(_label, filter(None, value[1:-1].split(",")))) or "base"
    name = key.removeprefix("model.").removeprefix("train.")
    return re.sub(r"[^\w.=+-]+", "_", f"{name}={value[-60:]}")

"""A grid of configs, each in a folder of its own under the config's `run_dir`."""

import itertools
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from pretrain.config import Config
from pretrain.config.run import INCIDENTAL, essentials
from pretrain.errors import UserError
from pretrain.runs.folder import IDENTITY, SETTINGS
from pretrain.runs.loading import load_config
from pretrain.tracking.address import choose_address, default_address

MOST_RUNS = 1000
_UNTRAINED = ("model.length_scale", "model.trained_length")  # they act only after training


def expand(
    source: str, overrides: Sequence[str], on_one_machine: bool
) -> tuple[Path, list[Config]]:
    """The sweep's folder and its runs. The config's `sweep` rows multiply the command line's."""
    axes = [_axis(override) for override in overrides]
    base = load_config(source, [axis[0] for axis in axes])
    given = {_key(override) for override in overrides}
    rows = [[_axis(x) for x in shlex.split(row) if _key(x) not in given] for row in base.sweep]
    grids = (itertools.product(*row, *axes) for row in rows or [[]])
    points = list(dict.fromkeys(itertools.islice(itertools.chain(*grids), MOST_RUNS + 1)))
    if len(points) > MOST_RUNS:
        raise UserError(f"the grid has over {MOST_RUNS:,} runs; give fewer values")
    if len({x for point in points for x in point if _key(x) == "run_dir"}) > 1:
        raise UserError("run_dir is the sweep's folder; give it one value")

    folder, shared = base.run_dir, [f"tracking.group={base.tracking.group or base.run_dir.name}"]
    if (folder / IDENTITY).exists():
        raise UserError(f"{folder} holds a run; give the sweep another run_dir")
    # One SQLite store is safe for the runs of one machine, and for no more.
    if on_one_machine and choose_address(folder, base.tracking.uri) == default_address(folder):
        shared.append(f"tracking.uri={default_address(folder).uri}")
    existing = {
        path.parent: essentials(yaml.safe_load(path.read_bytes()))
        for path in sorted(folder.glob(f"*/{SETTINGS}"))
    }
    configs: dict[Path, Config] = {}
    for point in points:
        varying = [x for x in point if any(x not in other for other in points)]
        run = folder / (",".join(map(_label, varying)) or "run")
        config = load_config(
            source, [*shared, *point, f"run_dir={run}"], min(existing, default=None)
        )
        ours = essentials(config.record())
        if run in existing and (key := _first_change(existing[run], ours)):
            raise UserError(f"{run} was trained with another {key}; give the sweep another run_dir")
        if (
            not any(_key(x).startswith((*INCIDENTAL, *_UNTRAINED)) for x in varying)
            and run not in existing
        ):
            # A grid that has grown names its runs by more keys, and must still find the old ones.
            alike = (x for x, its in existing.items() if not _first_change(its, ours))
            config.run_dir = next(alike, run)
        if configs.setdefault(config.run_dir, config) != config:
            raise UserError(f"two runs would share {run}; give values whose names differ")
    return folder, list(configs.values())


def _first_change(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    keys = (key for key in now | before if key not in _UNTRAINED)
    return next((key for key in keys if now.get(key) != before.get(key)), None)


def _axis(override: str) -> list[str]:
    """`key=a,b` is two overrides. A comma inside [ ] belongs to a list."""
    key, equals, values = override.partition("=")
    return [f"{key}{equals}{value}" for value in re.split(r",(?![^\[]*\])", values)]


def _key(override: str) -> str:
    return override.partition("=")[0]


def _label(override: str) -> str:
    key, _, value = override.partition("=")
    name = key.removeprefix("model.").removeprefix("train.")
    return re.sub(r"[^\w.=+-]+", "_", f"{name}={value[-60:]}")

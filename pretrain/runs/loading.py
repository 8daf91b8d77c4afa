"""Load the config of a run. With `init_from`, its model comes from that checkpoint."""

import os
from collections.abc import Sequence
from pathlib import Path

from pretrain.checkpoint.manifest import read_manifest
from pretrain.checkpoint.paths import checkpoint_paths, newest_usable
from pretrain.config import Config
from pretrain.config.earlier_defaults import EARLIER_DEFAULTS
from pretrain.config.files import config_settings, is_from_preset
from pretrain.config.parsing import Setting, fill
from pretrain.config.run import flattened, parse_parameter

from .folder import IDENTITY, SETTINGS, read_record, upgraded_parameters


def load_config(
    source: str | Path, overrides: Sequence[str] = (), sibling: Path | None = None
) -> Config:
    """Load a YAML file or a preset, with `dotted.key=value` overrides.

    `sibling` is a run of the same sweep, which a new run follows where defaults have changed.
    """
    settings = config_settings(source, overrides)
    if "init_from" in settings and settings["init_from"].value is not None:
        settings = _with_inherited_model(settings, str(source))
    config = fill(Config, settings, str(source))
    copied = Path(source).parent if Path(source).name == SETTINGS else None
    runs = (x for x in (config.run_dir, sibling, copied) if x and os.path.lexists(x / IDENTITY))
    if run := next(runs, None):
        config = fill(Config, settings | _kept_settings(settings, config, run), str(source))
    span = settings.get("model.gape.span")
    if run == config.run_dir and config.model.gape.span and not (span and span.value):
        _keep_span(config)
    return config


def _keep_span(config: Config) -> None:
    """Default GAPE's span to the length that the run began with, whatever it has now."""
    if newest := newest_usable(checkpoint_paths(config.run_dir), read_manifest)[0]:
        gape = config.model.gape
        gape.span = newest["settings"]["model"]["gape"]["span"] or gape.span


def _kept_settings(settings: dict[str, Setting], config: Config, run: Path) -> dict[str, Setting]:
    """The values of `run` for those keys of `EARLIER_DEFAULTS` that the user does not state."""
    stored, now = upgraded_parameters(read_record(run).parameters()), flattened(config.record())
    kept = {}
    for key, earlier in EARLIER_DEFAULTS.items():
        given = settings.get(key)
        is_old_null = given and given.value is None and callable(earlier.value)
        is_stated = given and given.value != "auto" and not (is_from_preset(given) or is_old_null)
        # Another run of the sweep may have its value from a row that this run is not in.
        is_swept = run != config.run_dir and any(f"{key}=" in row for row in config.sweep)
        suits = all(stored[x] == str(now[x]) for x in earlier.depends_on)
        if suits and not is_stated and not is_swept:
            kept[key] = Setting(parse_parameter(stored[key]), str(run / IDENTITY))
    return kept


def _with_inherited_model(settings: dict[str, Setting], source: str) -> dict[str, Setting]:
    """Replace a preset's model by that of `init_from`. What the user wrote wins over both."""
    from .init_from import inherited_model  # imports torch

    model = {key: setting for key, setting in settings.items() if key.startswith("model.")}
    others = {key: setting for key, setting in settings.items() if key not in model}
    stated = {key: setting for key, setting in model.items() if not is_from_preset(setting)}
    inherited = inherited_model(
        fill(Config, others, source), {key: setting.value for key, setting in stated.items()}
    )
    return others | {key: Setting(x, "init_from") for key, x in inherited.items()} | stated

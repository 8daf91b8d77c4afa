"""Load the config of a run. With `init_from`, its model comes from that checkpoint."""

import os
from collections.abc import Sequence
from pathlib import Path

from pretrain.config import Config
from pretrain.config.files import config_settings, is_from_preset
from pretrain.config.parsing import Setting, fill

from .folder import IDENTITY, read_record

# Keys that presets did not always set, with their defaults as run.json has them.
_NEWER_IN_PRESETS = {"model.slope_order": "standard", "parallel.zero": "None"}


def load_config(
    source: str | Path, overrides: Sequence[str] = (), sibling: Path | None = None
) -> Config:
    """`source` is a YAML file or a preset's name; each override is `dotted.key=value`.

    `sibling` is a run of the same sweep, which a new run follows where presets have changed.
    """
    settings = config_settings(source, overrides)
    if "init_from" in settings and settings["init_from"].value is not None:
        settings = _with_inherited_model(settings, str(source))
    config = fill(Config, settings, str(source))
    runs = (x for x in (config.run_dir, sibling) if x and os.path.lexists(x / IDENTITY))
    if run := next(runs, None):
        config = fill(Config, _as_it_began(settings, run), str(source))
    span = settings.get("model.gape.span")
    if run == config.run_dir and config.model.gape.span and not (span and span.value):
        _keep_span(config)
    return config


def _keep_span(config: Config) -> None:
    """GAPE's span defaults to the length that the run began with, whatever it has now."""
    from pretrain.checkpoint.finding import latest_checkpoint  # imports torch

    if newest := latest_checkpoint(config.run_dir):
        gape = config.model.gape
        gape.span = newest.settings["model"]["gape"]["span"] or gape.span


def _as_it_began(settings: dict[str, Setting], run: Path) -> dict[str, Setting]:
    """A run that began with a key's default keeps it, whatever its preset says now."""
    newer = [x for x in _NEWER_IN_PRESETS if x in settings and is_from_preset(settings[x])]
    stored = _NEWER_IN_PRESETS | (read_record(run).parameters() if newer else {})
    unset = [key for key in newer if stored[key] == _NEWER_IN_PRESETS[key]]
    return {key: setting for key, setting in settings.items() if key not in unset}


def _with_inherited_model(settings: dict[str, Setting], source: str) -> dict[str, Setting]:
    """The model of `init_from` replaces a preset's. What the user wrote wins over both."""
    from .init_from import inherited_model  # imports torch

    model = {key: setting for key, setting in settings.items() if key.startswith("model.")}
    others = {key: setting for key, setting in settings.items() if key not in model}
    stated = {key: setting for key, setting in model.items() if not is_from_preset(setting)}
    inherited = inherited_model(
        fill(Config, others, source), {key: setting.value for key, setting in stated.items()}
    )
    return others | {key: Setting(x, "init_from") for key, x in inherited.items()} | stated

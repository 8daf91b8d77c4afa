"""What a config needs from the internet, and where its jobs find that in `staging_dir`."""

import os
from collections.abc import Iterator
from pathlib import Path

from data_prep.sources import remote
from data_prep.sources.inputs import is_path
from data_prep.tokenization.loading import is_hub_name
from pretrain.config import Config
from pretrain.config.evaluation import EvaluationConfig
from pretrain.config.task_names import FILES

from .downloads import Download, evaluation_download


def downloads(config: Config) -> Iterator[Download]:
    """The config's downloads, less those of a source that is prepared or a model imported."""
    root = config.staging_dir
    if (model := model_to_import(config)) and is_hub_name(model):
        yield Download("model", model, root)
    raw = [x for x in config.data.named_sources().values() if x.inputs and not x.is_prepared]
    if raw and not config.init_from and is_hub_name(config.data.tokenizer):
        yield Download("tokenizer", config.data.tokenizer, root)
    inputs = [name for source in raw for name in source.inputs]
    for name in filter(remote.is_url, inputs):
        yield Download("corpus", name, root, for_training=True)
    for option, name in config.evaluation.files().items():
        if remote.is_url(name):
            yield evaluation_download(option, name, root)


def resolve(config: Config, kind: str, name: str) -> str:
    """What a job should open for `name`, from any working folder."""
    download = Download(kind, name, config.staging_dir)
    if download.is_staged:
        return str(download.files)
    is_from_hub = kind in ("model", "tokenizer")
    local = not (name == "bytes" or is_hub_name(name)) if is_from_hub else is_path(name)
    return str(Path(os.path.expanduser(name)).absolute()) if local else name


def with_resolved_files(config: Config) -> EvaluationConfig:
    """The evaluation's settings for a job. A URL that no task reads loses its secrets."""
    settings = config.evaluation
    files = {x: remote.shown(name) for x in ("corpus", *FILES) if (name := getattr(settings, x))}
    for option, name in settings.files().items():
        files[option] = resolve(
            config, evaluation_download(option, name, config.staging_dir).kind, name
        )
    return settings.model_copy(update=files)


def model_to_import(config: Config) -> str | None:
    """`init.model`, unless it has been imported to `init_from` already."""
    return config.init.model if config.init_from and not config.init_from.exists() else None

import argparse

from pretrain.cli.arguments import add_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)


def run(options: argparse.Namespace) -> None:
    from pretrain.config.files import parse_config
    from pretrain.data.downloads import fetch
    from pretrain.data.staging import downloads, import_staged_model

    config = parse_config(options.config, options.overrides)  # `init_from` may not exist yet
    for download in downloads(config):
        fetch(download)
        print(f"{download.kind} {download.shown}: {download.revision()}, in {download.folder}")
    if import_staged_model(config):
        print(f"Imported {config.init.model} to {config.init_from}.")
    if names := config.evaluation.harness_tasks():
        from pretrain.evaluation.tasks.harness_data import stage_tasks  # imports transformers

        for download in stage_tasks(names, config.staging_dir):
            print(f"lm-eval {download.shown}: {download.revision()}, in {download.folder}")
    print("This config needs nothing more from the internet.")

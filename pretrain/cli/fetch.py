import argparse

from pretrain.cli.arguments import add_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)


def run(options: argparse.Namespace) -> None:
    from pretrain.config.files import parse_config
    from pretrain.data.downloads import fetch
    from pretrain.data.staging import downloads, model_to_import, resolve

    config = parse_config(options.config, options.overrides)  # `init_from` may not exist yet
    for download in downloads(config):
        fetch(download)
        print(f"{download.kind} {download.shown}: {download.revision()}, in {download.folder}")
    if (model := model_to_import(config)) and config.init_from:
        from data_prep.tokenization.loading import is_hub_name
        from pretrain.hf.importing.import_model import import_model  # imports transformers

        hub_name = model.partition("@")[0] if is_hub_name(model) else None
        import_model(resolve(config, "model", model), config.init_from, hub_name)
        print(f"Imported {config.init.model} to {config.init_from}.")
    if names := config.evaluation.harness_tasks():
        from pretrain.evaluation.tasks.harness_data import stage_tasks  # imports transformers

        for download in stage_tasks(names, config.staging_dir):
            print(f"lm-eval {download.shown}: {download.revision()}, in {download.folder}")
    print("This config needs nothing more from the internet.")

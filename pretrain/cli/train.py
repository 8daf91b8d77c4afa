import argparse

from pretrain.cli.arguments import add_config, add_steering, steering_of
from pretrain.signals import catching_stops, exiting_on_stop


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_steering(parser)


def run(options: argparse.Namespace) -> None:
    with catching_stops():  # first, since a signal may come during the imports
        with exiting_on_stop():
            from pretrain.jobs import Train
            from pretrain.runs.loading import load_config

            config = load_config(options.config, options.overrides)
        Train(config=config, steering=steering_of(options)).run()

"""Refuse at submission whatever would stop the training job."""

import sys

from data_prep.prepare import Preparation
from data_prep.tokenization.loading import load_tokenizer
from data_prep.tokenization.tokenizer import tokenizes_alike
from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.checkpoint.manifest import TOKENIZER
from pretrain.config import Config
from pretrain.config.steering import Steering
from pretrain.data.repeats import check_planned_repeats
from pretrain.data.sources import open_sources
from pretrain.errors import UserError
from pretrain.model.from_config import architecture_from
from pretrain.runs import init_from, resuming
from pretrain.runs.rewinding import rewind_target
from pretrain.training.notices import without_effect
from pretrain.training.preflight import check_config, export_obstacle, preflight

from .parent import awaited_parent, tokenizer_name


def check_training(
    config: Config, preparations: dict[str, Preparation], for_gpu: bool, steering: Steering
) -> None:
    if not preparations and not awaited_parent(config):
        spec = preflight(config, for_gpu, steering)
        scale = None if config.evaluation.length_scale else spec.unsaved_length_scale
        for notice in filter(None, [*without_effect(spec), scale]):
            print(notice, file=sys.stderr)
        return
    _check_without_inputs(config, preparations, for_gpu, steering)


def _check_without_inputs(
    config: Config, preparations: dict[str, Preparation], for_gpu: bool, steering: Steering
) -> None:
    """Do as much of `preflight` as needs neither the data nor the step of `init_from`."""
    user, _ = check_config(config, for_gpu)
    if obstacle := export_obstacle(config, user):
        print(f"warning: {obstacle}.", file=sys.stderr)
    own = rewind_target(config, steering.rewind) or latest_checkpoint(config.run_dir)
    tokenizer = next((x.tokenizer for x in preparations.values()), None)
    tokenizer = tokenizer or load_tokenizer(tokenizer_name(config))
    tokenizers = []
    if own and not steering.change:
        raise UserError(
            f"{config.run_dir} has been trained, and its data is gone; prepare that again by "
            "itself, with `pretrain prepare`, or choose another run_dir. If the source is a new "
            "one, add --change"
        )
    if own:
        sizes = architecture_from(config, own.architecture.vocab_size)
        resuming.check_resume(config, sizes, user, own)
        tokenizers.append(own.path / TOKENIZER)
    elif config.init_from:
        parent = init_from.expected_parent(config)
        sizes = architecture_from(config, parent.architecture.vocab_size)
        init_from.check_parent(config, sizes, user, parent)
    awaited = awaited_parent(config)
    if awaited:
        check_planned_repeats(config, awaited.config)
    theirs = [x.path for x in awaited.config.data.named_sources().values()] if awaited else []
    ready = {
        name: source
        for name, source in config.data.named_sources().items()
        if name not in preparations and (source.is_prepared or source.path not in theirs)
    }
    if ready or not config.data.named_sources():
        sources = open_sources(config.data.model_copy(update={"path": None, "sources": ready}))
        tokenizers += [source.dataset.tokenizer_dir for source in sources]
    for folder in tokenizers:
        if not tokenizes_alike(
            (folder / "tokenizer.json").read_bytes(), tokenizer.backend.to_str()
        ):
            advice = (
                f"prepare it again with --tokenizer {tokenizer_name(config)}"
                if config.init_from
                else f"set data.tokenizer={folder}"
            )
            raise UserError(
                f"{folder.parent} was made by another tokenizer than the one that the other "
                f"sources would get; {advice}"
            )

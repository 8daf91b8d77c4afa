"""What a resume makes of settings that differ from its checkpoint's."""

from collections.abc import Iterator

from pretrain.checkpoint.finding import checkpoint_paths, step_of
from pretrain.checkpoint.format import Checkpoint
from pretrain.config import Config
from pretrain.config.data import DataConfig
from pretrain.config.run import flattened

_ONLY_AT_THE_FIRST_STEP = ("init_from", "init.step", "init.optimizer", "init.data_position")


def warmup_steps(config: Config, resume: Checkpoint | None) -> int:
    """A share is turned into steps once, so that a longer run does not warm up again."""
    train = config.train
    if resume and train.warmup_steps is None and train.warmup == resume.settings["train"]["warmup"]:
        return resume.warmup_steps
    return train.steps_of_warmup


def too_late(config: Config, resume: Checkpoint) -> Iterator[str]:
    """A warning for each new setting that concerns only steps which are already trained."""
    skipped = DataConfig(skip_batches=resume.settings["data"]["skip_batches"])
    step = config.data.first_other_skip(skipped)
    if step is not None and step <= resume.step:
        kept = [x for x in map(step_of, checkpoint_paths(config.run_dir)) if x < step]
        advice = f"add --rewind {kept[-1]}" if kept else "--rewind would need an earlier checkpoint"
        yield (
            f"warning: data.skip_batches has changed for step {step:,}, and the run is already at "
            f"step {resume.step:,}. To train that step again, {advice}."
        )
    before, now = flattened(resume.settings), flattened(config.record())
    for key in _ONLY_AT_THE_FIRST_STEP if config.init_from or config.init.step is not None else ():
        if now[key] not in (None, before[key]):
            yield (
                f"warning: {key} is now {now[key]}, which has no effect: the run goes on from its "
                f"own step {resume.step:,}. To go back in this run, use --rewind STEP; to start "
                "anew, choose another run_dir."
            )

"""What a resume makes of settings that differ from its checkpoint's."""

from collections.abc import Iterator
from typing import Any

from pretrain.checkpoint.format import Checkpoint
from pretrain.checkpoint.paths import checkpoint_paths, step_of
from pretrain.checkpoint.phases import Phase, continued
from pretrain.config import Config
from pretrain.config.data import DataConfig
from pretrain.config.run import flattened
from pretrain.errors import UserError
from pretrain.model.architecture import Architecture
from pretrain.model.user_code import UserCode

from .init_from import differences, model_changes

_FIXED = ("seed", "train.only_gates", "train.optimizer")
_ONLY_AT_THE_FIRST_STEP = ("init_from", "init.step", "init.optimizer", "init.data_position")


def check_resume(
    config: Config, architecture: Architecture, user: UserCode, resume: Checkpoint
) -> None:
    """Refuse a resume with changes that not even `--change` allows."""
    settings = (flattened(x) for x in (resume.settings, config.record()))
    changes = differences(*({key: x[key] for key in _FIXED} for x in settings))
    changes += model_changes(resume.architecture, architecture)
    stored = resume.user_sources()
    changed = [key for key, source in user.sources.items() if source != stored.get(key)]
    changes += [f"the {key.replace('_', ' ')}'s file has changed" for key in changed]
    if changes:
        raise UserError(
            f"cannot resume {resume.path}: {'; '.join(changes)}. Restore the run's settings, "
            f"or choose another run_dir, with init_from={config.run_dir} to keep the weights"
        )


def next_phases(config: Config, wanted: Phase, resume: Checkpoint, change: bool) -> list[Phase]:
    phases = continued(resume.phases, resume.step, resume.positions, wanted)
    if change or len(phases) == len(resume.phases):
        return phases
    last = resume.phases[-1]
    changes = differences(_keys(last, resume.settings), _keys(wanted, config.record()))
    for name, source in wanted.sources.items():
        if name in last.sources and last.sources[name].fingerprint != source.fingerprint:
            changes.append(f"{_prefix(name, config.record())}path holds other data")
    raise UserError(
        f"cannot resume {resume.path}: {'; '.join(changes)}. Add --change to go on like this in "
        f"the same run, restore the run's settings, or choose another run_dir, with "
        f"init_from={config.run_dir} to keep the weights"
    )


def _keys(phase: Phase, settings: dict[str, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {"train.seq_len": phase.seq_len, "data.packing": phase.packing}
    for name, source in phase.sources.items():
        prefix = _prefix(name, settings)
        keys[f"{prefix}min_length"] = source.min_length
        keys[f"{prefix}max_length"] = source.max_length
        if settings["data"]["sources"]:
            keys[f"{prefix}weight"] = source.weight
    return keys | {"train.global_batch": phase.global_batch}


def _prefix(source: str, settings: dict[str, Any]) -> str:
    return f"data.sources.{source}." if settings["data"]["sources"] else "data."


def warmup_steps(config: Config, resume: Checkpoint | None) -> int:
    """The warm-up in steps. A resumed run keeps its own, so a longer one does not warm up again."""
    train = config.train
    if resume and train.warmup_steps is None and train.warmup == resume.settings["train"]["warmup"]:
        return resume.warmup_steps
    return train.steps_of_warmup


def unpenalised_steps(config: Config, resume: Checkpoint | None) -> int:
    """The steps before the reach penalty. Once it has begun, a longer run does not pause it."""
    train, stored = config.train, resume.settings["train"] if resume else {}
    is_same = stored.get("reach_penalty_start") == train.reach_penalty_start
    if resume and is_same and stored["reach_penalty"] and resume.step > resume.unpenalised_steps:
        return resume.unpenalised_steps
    return round(train.reach_penalty_start * train.steps)


def ignored_change_warnings(config: Config, resume: Checkpoint) -> Iterator[str]:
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

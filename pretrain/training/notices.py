"""What a job says as it starts."""

from collections.abc import Iterator

from pretrain.config.training import TrainConfig
from pretrain.data.sources import validation_leak_notice
from pretrain.runs.folder import RunRecord
from pretrain.runs.resuming import ignored_change_warnings

from .preflight import RunSpec, export_obstacle
from .schedule import learning_rate


def steering_lines(spec: RunSpec, record: RunRecord) -> Iterator[str]:
    """Yield lines on a rewind and on changed settings. `record` already has this start."""
    start, schedule = record.starts[-1], spec.schedule
    if start.rewind:
        folder = spec.config.run_dir / start.rewind.folder
        yield f"Rewound to step {start.step:,}. What came after it is in {folder}."
    if changes := [[], *record.changes()][-1]:
        yield f"Changed since the last start, from step {start.step + 1:,} on:"
        yield from (f"  {change}" for change in changes)
    if schedule.warmup_steps != spec.config.train.steps_of_warmup:
        yield (
            f"The run keeps its warm-up of {schedule.warmup_steps:,} steps; train.warmup_steps "
            "sets another."
        )
    if spec.resume and start.step < spec.last_step:
        stored = spec.resume.settings["train"] | {"warmup_steps": spec.resume.warmup_steps}
        before = TrainConfig.model_construct(**stored)
        old, new = (learning_rate(x, start.step) for x in (before, schedule))
        if old != new:
            yield f"At step {start.step:,} the learning rate was {old:.3g}, and is now {new:.3g}."
    yield from without_effect(spec)


def without_effect(spec: RunSpec) -> Iterator[str]:
    """The flags and settings that will not do what they seem to ask."""
    train, default = spec.config.train, TrainConfig()
    if spec.resume:
        yield from ignored_change_warnings(spec.config, spec.resume)
    if spec.config.validation.sequences and (leak := validation_leak_notice(spec.sources)):
        yield leak
    if obstacle := export_obstacle(spec.config, spec.user_code):
        yield f"warning: {obstacle}."
    if spec.steering.change and not spec.resume:
        yield f"--change has no effect: {spec.config.run_dir} has no checkpoint, and starts anew."
    if spec.is_changed and spec.phase.steps_before >= spec.last_step:
        yield "--change has no effect: no step is left. Raise train.steps or train.stop_after."
    if spec.steering.rewind is not None and not spec.rewinds:
        yield (
            f"The last start had --rewind {spec.steering.rewind} and these settings too, so the "
            "run is not rewound again."
        )
    if train.warmup_steps is not None and train.warmup != default.warmup:
        yield "train.warmup has no effect beside train.warmup_steps."
    if train.cooldown_steps is not None and train.schedule != "wsd":
        yield "train.cooldown_steps has no effect without train.schedule=wsd."
    elif train.cooldown_steps is not None and train.cooldown != default.cooldown:
        yield "train.cooldown has no effect beside train.cooldown_steps."
    if train.spike_window != default.spike_window and not train.spike_sigmas:
        yield "train.spike_window has no effect without train.spike_sigmas."

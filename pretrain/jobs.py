"""Settings for the prepare, export and evaluate stages. `pretrain stage FILE` runs one.

They travel to the job as JSON, beside the frozen code that reads them.
"""

import hashlib
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from data_prep.prepare import Preparation
from pretrain.config import Config
from pretrain.config.evaluation import EvaluationConfig
from pretrain.config.task_names import FILES, own_task, task_label
from pretrain.data.downloads import staged_tasks
from pretrain.errors import UserError
from pretrain.slurm.site import SiteProfile

_ALWAYS_NAMED = {"samples", "seed", "gate_floor", "dtype", "batch_tokens"}
_NAMED_APART = {"tasks", "lengths", "decoders", "chat", "corpus", *FILES}
_UNNAMED = {"jobs", "every", "gpu"}
STEP_JOBS = "step-jobs.json"  # in the archive of a run with `evaluation.every`


class PrepareSettings(BaseModel):
    command: Literal["prepare"] = "prepare"
    inputs: list[str]
    out: Path
    tokenizer: str
    options: dict[str, Any]  # the other keyword arguments of `Preparation`

    def paths(self) -> list[str]:
        return [*self.inputs, str(self.out), self.tokenizer]

    def preparation(self) -> Preparation:
        return Preparation(self.inputs, self.out, tokenizer=self.tokenizer, **self.options)


class ExportSettings(BaseModel):
    command: Literal["export"] = "export"
    run_dir: Path
    step: int

    def paths(self) -> list[str]:
        return []

    @property
    def out(self) -> Path:
        return self.run_dir / f"export-{self.step}"


class EvaluateSettings(BaseModel):
    command: Literal["eval"] = "eval"
    run_dir: Path
    step: int
    evaluation: EvaluationConfig
    trust_remote_code: bool
    staging_dir: Path

    def paths(self) -> list[str]:
        return _inputs(self.evaluation, self.staging_dir)

    def at(self, step: int) -> Self:
        return self.model_copy(update={"step": step})

    @property
    def model(self) -> str:
        return str(self.run_dir)

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments of `evaluate`."""
        options = self.model_dump(include={"step", "trust_remote_code", "staging_dir"})
        return options | {"skip_impossible": True}

    @property
    def out(self) -> Path:
        """Named after the settings. The spelling is fixed, so that stored results are found."""
        settings = self.evaluation
        values = settings.model_dump(include=_ALWAYS_NAMED)
        # A newer setting counts only away from its default, so that adding one renames nothing.
        others = _ALWAYS_NAMED | _NAMED_APART | _UNNAMED
        values |= settings.model_dump(exclude=others, exclude_defaults=True)
        values |= {"task": ",".join(map(_named, settings.tasks))}
        values |= {"lengths": ",".join(map(str, settings.lengths))} | settings.files()
        words = [f"--{k.replace('_', '-')}={v}" for k, v in values.items() if v not in (None, "")]
        words += [f"--decoder={decoder}" for decoder in settings.decoders]
        words += ["--chat"] * settings.chat + ["--trust-remote-code"] * self.trust_remote_code
        digest = hashlib.sha256(ascii(words).encode()).hexdigest()[:6]
        return self.run_dir / f"evaluation-{self.step}-{digest}"


def _inputs(settings: EvaluationConfig, staging_dir: Path) -> list[str]:
    return [*settings.files().values(), *map(str, staged_tasks(settings, staging_dir).values())]


def _named(task: str) -> str:
    """A user's task counts by its file's content, wherever that lies."""
    if not (own := own_task(task)):
        return task
    return f"{task_label(own.name, own.mode)}@{own.digest()}"


class EvalCommand(BaseModel):
    """`pretrain eval --site`, which takes any model and any folder."""

    command: Literal["eval --site"] = "eval --site"
    model: str
    out: Path
    evaluation: EvaluationConfig
    step: int | None
    trust_remote_code: bool
    include_path: str | None
    skip_impossible: bool
    staging_dir: Path = Field(default_factory=lambda: Config().staging_dir)

    def paths(self) -> list[str]:
        return [str(self.out), self.include_path or "", *_inputs(self.evaluation, self.staging_dir)]

    @property
    def options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"command", "model", "out", "evaluation"})


class StepJobs(BaseModel):
    """What a submitted training needs to queue the evaluation of a step."""

    command: Literal["eval --step"] = "eval --step"
    work: EvaluateSettings
    site: SiteProfile  # without its secrets
    secrets: list[str] = []  # their names; the training job has their values
    folders: list[Path]  # for a container to mount
    submitted_in: Path


StageSettings = PrepareSettings | ExportSettings | EvaluateSettings | EvalCommand


def read_stage_settings(path: Path) -> StageSettings | StepJobs:
    try:
        return TypeAdapter(StageSettings | StepJobs).validate_json(path.read_bytes())
    except ValidationError:
        raise UserError(f"{path} is not a stage's file; `pretrain submit` writes those") from None

"""`Evaluation`: one model, the settings to score it with, and the folder for the results."""

import hashlib
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from pretrain.config import Config
from pretrain.config.evaluation import EvaluationConfig
from pretrain.config.section import StepsOrZero
from pretrain.config.task_names import FILES, own_task, task_label
from pretrain.data.downloads import staged_tasks
from pretrain.data.staging import with_resolved_files
from pretrain.runs.rows import Row

_ALWAYS_NAMED = {"samples", "seed", "gate_floor", "dtype", "batch_tokens"}
_NAMED_APART = {"tasks", "lengths", "decoders", "chat", "corpus", *FILES}
_UNNAMED = {"jobs", "every", "gpu", "device_map"}


class Evaluation(BaseModel):
    model: str  # a run, an export or a Hugging Face name
    out: Path
    settings: EvaluationConfig
    step: StepsOrZero | None = None
    trust_remote_code: bool = False
    include_path: str | None = None
    skip_impossible: bool = False
    staging_dir: Path = Field(default_factory=lambda: Config().staging_dir)

    @classmethod
    def of_run(cls, config: Config, step: int) -> Self:
        """The evaluation that a run's own config asks for, into a folder of that run."""
        settings, has_own_code = with_resolved_files(config), bool(config.model.user_classes)
        return cls(
            model=str(config.run_dir),
            out=config.run_dir / f"evaluation-{step}-{_digest(settings, has_own_code)}",
            settings=settings,
            step=step,
            trust_remote_code=has_own_code,
            skip_impossible=True,
            staging_dir=config.staging_dir,
        )

    def at(self, step: int) -> Self:
        """One from `of_run`, for another step of that run."""
        out = self.out.with_name(f"evaluation-{step}-{self.out.name.rpartition('-')[2]}")
        return self.model_copy(update={"step": step, "out": out})

    def paths(self) -> list[str]:
        """What it reads and writes apart from the model, for a container to mount."""
        staged = map(str, staged_tasks(self.settings, self.staging_dir).values())
        return [str(self.out), self.include_path or "", *self.settings.files().values(), *staged]

    def compute(self, part: tuple[int, int] | None = None) -> list[Row]:
        """Score the samples that `out` lacks, and return all its results."""
        from .evaluate import evaluate  # imports transformers

        return evaluate(
            **{name: getattr(self, name) for name in Evaluation.model_fields}, part=part
        )


def _digest(settings: EvaluationConfig, has_own_code: bool) -> str:
    """Name the settings. The spelling is fixed, so that stored results are found."""
    values = settings.model_dump(include=_ALWAYS_NAMED)
    # A newer setting counts only away from its default, so that adding one renames nothing.
    others = _ALWAYS_NAMED | _NAMED_APART | _UNNAMED
    values |= settings.model_dump(exclude=others, exclude_defaults=True)
    values |= {"task": ",".join(map(_task_name, settings.tasks))}
    values |= {"lengths": ",".join(map(str, settings.lengths))} | settings.files()
    words = [f"--{k.replace('_', '-')}={v}" for k, v in values.items() if v not in (None, "")]
    words += [f"--decoder={decoder}" for decoder in settings.decoders]
    words += ["--chat"] * settings.chat + ["--trust-remote-code"] * has_own_code
    return hashlib.sha256(ascii(words).encode()).hexdigest()[:6]


def _task_name(task: str) -> str:
    """Name a task. A user's own counts by its file's content, wherever that lies."""
    if not (own := own_task(task)):
        return task
    return f"{task_label(own.name, own.mode)}@{own.digest()}"

"""Typed jobs: each holds what one command is asked to do, and its `run` does that and prints.

Commands, the functions for Python and a pipeline's stages all build these. They import the heavy
libraries inside `run`, so a mistake in an option is refused at once.
"""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from pretrain.config import Config
from pretrain.config.evaluation import EvaluationConfig, Length
from pretrain.config.flags import from_flags, listed
from pretrain.config.model import LengthScaleKind
from pretrain.config.section import Count, StepsOrZero
from pretrain.config.steering import NO_STEERING, Steering
from pretrain.config.whole_numbers import Tokens
from pretrain.errors import UserError
from pretrain.evaluation.formatting import table
from pretrain.evaluation.request import Evaluation
from pretrain.notices import plain_warnings
from pretrain.processes import Child, wait_for_all
from pretrain.signals import catching_stops, exiting_on_stop

if TYPE_CHECKING:
    from data_prep.prepare import Preparation

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}


class Job(BaseModel):
    model_config = ConfigDict(extra="forbid")

    command: str
    """The command that a user knows this work by."""
    part: tuple[int, int] | None = None
    """(I, N): do only share I of N. `Prepare` and `Evaluate` can be shared so."""

    def run(self) -> None:
        raise NotImplementedError

    def paths(self) -> list[str]:
        """What it reads and writes outside the run's folder, for a container to mount."""
        return []


class Prepare(Job):
    command: Literal["prepare"] = "prepare"
    inputs: list[str]
    out: Path
    tokenizer: str
    options: dict[str, Any]  # the other keyword arguments of `Preparation`
    workers: int | None = None

    def paths(self) -> list[str]:
        return [*self.inputs, str(self.out), self.tokenizer]

    def preparation(self) -> "Preparation":
        from data_prep.prepare import Preparation

        return Preparation(self.inputs, self.out, tokenizer=self.tokenizer, **self.options)

    def run(self) -> None:
        from pretrain.data.formatting import describe_counts

        preparation = self.preparation()
        if self.part:
            preparation.do_tasks(self.workers, *self.part)
            print(f"Part {self.part[0]} of {self.part[1]} is done.")
            return
        if preparation.is_prepared():
            print("Already prepared from these inputs, and left as it is:")
        dataset = preparation.finish(self.workers)
        print(*describe_counts(dataset), sep="\n")
        if preparation.selection.validation_share and not dataset.tokens("validation"):
            print("No document was held out. For a validation loss, raise --validation-share or")
            print("add documents (a text file is one document).")


class Train(Job):
    command: Literal["train"] = "train"
    config: Config
    steering: Steering = NO_STEERING

    def run(self) -> None:
        with catching_stops():  # first, since a signal may come during the imports
            with exiting_on_stop():
                from pretrain.training.train import train

            train(self.config, self.steering)


def _bytes(size: object) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([kmg]?)b?", str(size).lower())
    if not match or not (count := int(float(match[1]) * _UNITS[match[2]])):
        raise ValueError("should be a size such as 500MB or 2GB")
    return count


class Export(Job):
    command: Literal["export"] = "export"
    source: Path
    out: Path
    step: Annotated[list[StepsOrZero], BeforeValidator(listed)] = []
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    shard_size: Annotated[int, BeforeValidator(_bytes)] = 2 * 10**9
    context: Annotated[Tokens, Field(ge=1, lt=10**10)] | None = None
    length_scale: LengthScaleKind | None = None
    trained_length: Length | None = None
    skip_check: bool = False
    trust_remote_code: bool = False

    def run(self) -> None:
        from pretrain.hf.exporting.export import export
        from pretrain.hf.exporting.model_card import describe_check, describe_steps
        from pretrain.hf.rescaling import Rescaling

        step, config, comparison = export(
            self.source,
            self.out,
            check=not self.skip_check,
            rescaling=Rescaling(self.length_scale, self.trained_length),
            **self.model_dump(
                include={"step", "dtype", "shard_size", "context", "trust_remote_code"}
            ),
        )
        kind, is_average = f"{config['architectures'][0]} in {config['dtype']}", len(self.step) > 1
        what = f"the mean of {describe_steps(self.step)}" if is_average else f"step {step}"
        print(f"Exported {what} of {self.source} to {self.out}: {kind}.")
        if comparison and is_average:
            print(describe_check(comparison, len(self.step)))
        elif comparison:
            error, limit = (f"{x:.1e}" for x in comparison)
            print(f"Its logits differ from the checkpoint's by {error}; the limit is {limit}.")


class ExportStep(Job):
    """Export a step into its own run's folder, sharing the files that evaluating it will read."""

    command: Literal["export"] = "export"
    run_dir: Path
    step: int

    @property
    def out(self) -> Path:
        return self.run_dir / f"export-{self.step}"

    def run(self) -> None:
        from pretrain.hf.exporting.averaging import find_steps
        from pretrain.hf.exporting.cache import share_export
        from pretrain.hf.rescaling import Rescaling
        from pretrain.runs.pins import unpin

        share_export(find_steps(self.run_dir, [self.step], Rescaling())[0], self.out)
        unpin(self.run_dir, self.out)
        print(f"Exported step {self.step} of {self.run_dir} to {self.out}.")


class Evaluate(Evaluation, Job):
    command: Literal["eval"] = "eval"
    devices: Count | None = None

    @classmethod
    def from_flags(cls, **flags: Any) -> Self:
        """Take the job's own fields and those of its `settings` side by side, as `eval` does."""
        names = EvaluationConfig.model_fields.keys() - {"jobs", "every", "gpu"}
        given = {name: flags.pop(name) for name in names & flags.keys()}
        given |= {name: listed(given.get(name)) for name in ("tasks", "lengths")}
        if not given["tasks"]:
            raise UserError("--task names no task; give one, such as perplexity")
        return from_flags(cls, settings=from_flags(EvaluationConfig, **given), **flags)

    def run(self) -> None:
        from pretrain.evaluation.live.steps import evaluate_pending, pending_of
        from pretrain.runs.pins import unpin

        ends_backlog = self.settings.every and not self.part
        with catching_stops(), plain_warnings():
            if ends_backlog:  # so that the report has every step
                evaluate_pending(self, {}, skip_step=self.step)
            if not self.part:
                self._share_among_devices()
            results = self.compute(self.part)
        if not self.part:
            unpin(Path(self.model), self.out)
            print(*table(results), f"\nWrote {self.out}/results.jsonl and samples.jsonl.", sep="\n")
        if ends_backlog:
            pending_of(self).close()

    def _share_among_devices(self) -> None:
        import torch

        from pretrain.parallel.devices import share_of_machine

        gpus, is_spread = torch.cuda.device_count(), self.settings.device_map is not None
        count = self.devices or (1 if is_spread else gpus)
        with contextlib.ExitStack() as stack:
            parts = []
            for number in range(count) if count > 1 else ():
                job = self.model_copy(update={"part": (number, count)})
                share = share_of_machine(number, count, max(1, gpus // count) if is_spread else 1)
                parts.append(stack.enter_context(Child(job.run, env=share)))
            wait_for_all(parts, "a part")


class Report(Job):
    command: Literal["report"] = "report"
    runs: Annotated[list[Path], Field(min_length=1)]
    out: Path
    baseline: Path | None = None
    names: dict[Path, str] = {}

    @classmethod
    def from_flags(cls, runs: Sequence[tuple[str | None, str]], **flags: Any) -> Self:
        """Take each of the `runs` as its name, or None, and its path."""
        names: dict[str, str] = {}
        for name, path in runs:
            if name is None:
                continue
            if not name.strip():
                raise UserError(f"the name of {path} is empty; give one, or only the path")
            if names.setdefault(path, name) != name:
                raise UserError(f"{path} is named both {names[path]!r} and {name!r}; give one name")
        return from_flags(cls, runs=[path for _, path in runs], names=names, **flags)

    def run(self) -> None:
        from pretrain.report.report import write_report

        folder = write_report(self.runs, self.out, self.baseline, self.names)
        print(f"Wrote {self.out}. Its figures and tables are also in {folder}.")


def read_job(path: Path) -> Job:
    """Read the JSON file that takes a stage's job to its Slurm node."""
    try:
        kinds = Prepare | ExportStep | Evaluate | Report
        return TypeAdapter(kinds).validate_json(path.read_bytes())
    except ValidationError:
        raise UserError(f"{path} is not a stage's file; `pretrain submit` writes those") from None

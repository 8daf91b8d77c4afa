"""`Config`: every setting of a run, with the sections that are too small for a file."""

import ast
import contextlib
import copy
import functools
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from .data import DataConfig
from .earlier_defaults import EARLIER_DEFAULTS
from .evaluation import EvaluationConfig
from .limits import size_violation
from .model import ModelConfig
from .model_options import USER_KEYS
from .redaction import redacted_setting
from .section import AbsolutePath, Count, Natural, Section, StepCount, StepsOrZero
from .training import AttentionConfig, ParallelConfig, TrainConfig
from .whole_numbers import Whole

# Keys that do not change what is learned: runs that differ only in these are one experiment.
INCIDENTAL = (
    *("run_dir", "staging_dir", "sweep", "init.step", "parallel.", "tracking.", "checkpoint."),
    *("profile.", "validation.", "evaluation.", "attention.backend", "train.micro_batch"),
    *("train.compile", "train.recompute", "train.stop_after", "data.allow_repeats"),
)
UNTRAINED = ("model.length_scale", "model.trained_length")  # they act only after training
PASS_TOKENS = 8192  # on one rank in a default micro-batch, until a GPU's memory says otherwise


class ValidationConfig(Section):
    every: StepCount = 100
    """Steps between validation losses. The last step has one too."""
    sequences: Natural = 32
    """Sequences of each source to validate on, the same each time. 0 turns validation off."""


class CheckpointConfig(Section):
    every: StepCount = 500
    """Steps between checkpoints. The last step has one too."""
    keep: Count = 2
    """How many of the newest to keep."""
    milestone_every: StepCount | None = None
    """Steps between checkpoints that are kept for good."""
    milestone_weights_only: bool = False
    """Drop a milestone's optimizer state once it is no longer among the newest."""


class InitConfig(Section):
    model: str | None = None
    """A Hugging Face model, as `NAME[@REVISION]`, that `pretrain fetch` imports to `init_from`."""
    step: StepsOrZero | None = None
    """Which kept step of the run in `init_from`. Default: its newest."""
    optimizer: bool = False
    """Carry the optimizer's state over from `init_from`."""
    data_position: bool = True
    """Go on in each source from where `init_from` stopped."""


class TrackingConfig(Section):
    uri: str | None = None
    """MLflow's tracking URI. Default: `MLFLOW_TRACKING_URI`, or SQLite in `run_dir/mlflow.db`."""
    experiment: str = "decay-pretrain"
    """MLflow's experiment."""
    group: str | None = None
    """An MLflow tag, `group`, for runs that belong together. A sweep sets it."""
    tensorboard: bool = False
    """Also write TensorBoard's event files, in `run_dir/tensorboard`."""
    gates_every: StepsOrZero = 50
    """Steps between gate statistics. The first and last step have them too. 0 turns them off."""


class ProfileConfig(Section):
    start: StepCount | None = None
    """The first step to profile. Each rank writes a Chrome trace to `run_dir/profile`."""
    steps: StepCount = 2
    """How many steps to profile."""


class Config(Section):
    run_dir: AbsolutePath = Field(default=Path("runs/run"), validate_default=True)
    """Where the run is kept. Default: `runs/` and the config's name."""
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    """Sets the first weights and the order of the batches."""
    init_from: AbsolutePath | None = None
    """A run, a checkpoint or an import to start from. Its model replaces a preset's."""
    staging_dir: AbsolutePath = Field(
        default=Path("~/.cache/decay-pretrain"), validate_default=True
    )
    """Where `pretrain fetch` keeps downloads. The compute nodes must see it."""
    sweep: list[str] = []
    """Grids for `pretrain sweep`, each as on its command line: `seed=0,1 model.layers=2,4`."""
    init: InitConfig = InitConfig()
    data: DataConfig = DataConfig()
    model: ModelConfig = Field(default_factory=ModelConfig)
    attention: AttentionConfig = AttentionConfig()
    train: TrainConfig = TrainConfig()
    parallel: ParallelConfig = ParallelConfig()
    validation: ValidationConfig = ValidationConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    tracking: TrackingConfig = TrackingConfig()
    profile: ProfileConfig = ProfileConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    _pass_tokens: int = PrivateAttr(PASS_TOKENS)  # never stored: a run may resume on another GPU

    @model_validator(mode="after")
    def _derive(self) -> Self:
        if self.init.model and not self.init_from:
            raise ValueError("init.model needs a folder to be imported to; give it as init_from")
        if (self.model.trained_length or self.train.seq_len) < self.train.seq_len:
            raise ValueError(
                f"model.trained_length ({self.model.trained_length}) is below train.seq_len "
                f"({self.train.seq_len}); raise it, or leave it out"
            )
        if "gape" in self.model.sections:
            self.model.gape.span = self.model.gape.span or self.train.seq_len
        return self

    def size_violation(self) -> tuple[str, str] | None:
        return size_violation(self)

    @property
    def micro_batch(self) -> int:
        if self.train.micro_batch:
            return self.train.micro_batch
        per_rank = max(1, self.train.global_batch // self.parallel.data)
        # A pipeline idles unless each stage has several micro-batches.
        passes = 4 * self.parallel.pipeline if self.parallel.pipeline > 1 else 1
        fitting = self._pass_tokens * self.parallel.context // self.train.seq_len
        most = max(1, min(per_rank // passes, fitting))
        return next(size for size in range(most, 0, -1) if per_rank % size == 0)

    @property
    def micro_batches(self) -> int:
        """Forward passes on one rank in a step."""
        return self.train.global_batch // (self.parallel.data * self.micro_batch)

    def with_pass_tokens(self, tokens: int) -> Self:
        """A copy whose default micro-batch gives a rank up to `tokens` tokens."""
        config = self.model_copy()
        config._pass_tokens = tokens
        return config

    @property
    def zero_stage(self) -> int:
        if self.parallel.zero != "auto":
            return self.parallel.zero
        # ZeRO-2 would reduce the gradients in every micro-batch.
        return 1 if self.parallel.pipeline > 1 or self.micro_batches > 1 else 2

    def compile_mode(self, device_type: str) -> bool | Literal["layers"]:
        """Return `train.compile`, or if it is not set, the default for this device and layout."""
        if self.train.compile is not None or device_type != "cuda":
            return self.train.compile or False
        # Whole layers take less of the host's time. But they would keep the weights that ZeRO-3
        # frees, and tensor parallelism's messages cut their graphs.
        return "layers" if self.parallel.tensor == 1 and self.zero_stage != 3 else True

    def record(self) -> dict[str, Any]:
        """The settings as they may be stored: with no tracking URI, and no secret of a URL."""
        return _redacted(self.model_dump(mode="json", exclude={"tracking": {"uri"}}))


def _redacted(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    return {
        name: _redacted(value, f"{prefix}{name}.")
        if isinstance(value, dict)
        else redacted_setting(prefix + name, value)
        for name, value in settings.items()
    }


def flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key."""
    flat = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat.update(flattened(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def experiment_settings(record: dict[str, Any]) -> dict[str, Any]:
    """The settings of a `Config.record()` that define the experiment: all but `INCIDENTAL`."""
    flat = flattened(_redacted(record))  # a stored record may still hold a secret
    flat |= implied_settings(flat)
    settings = {k: v for k, v in flat.items() if not k.startswith(INCIDENTAL)}
    return settings | {f"model.{x}": settings[f"model.{x}"].rpartition("/")[2] for x in USER_KEYS}


@functools.cache
def default_settings() -> dict[str, Any]:
    """Today's defaults, by dotted key."""
    return flattened(Config().record())


def implied_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """The values that a stored config leaves unsaid, as they were when it was written.

    Keys are dotted. The values of `stored` may be run.json's texts.
    """
    implied = {key: copy.copy(x) for key, x in default_settings().items() if key not in stored}
    for key, (value, depends_on) in EARLIER_DEFAULTS.items():
        if callable(value) and parse_parameter(stored.get(key)) is None:
            implied[key] = value(*(parse_parameter((stored | implied)[x]) for x in depends_on))
        elif key not in stored:
            implied[key] = value
    return implied


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    """A stored `Config.record()`, with its `implied_settings` filled in."""
    record = copy.deepcopy(record)
    for key, value in implied_settings(flattened(record)).items():
        *sections, name = key.split(".")
        functools.reduce(lambda x, part: x.setdefault(part, {}), sections, record)[name] = value
    return record


def parse_parameter(text: Any) -> Any:
    """The value behind one of run.json's texts, such as `None` or `[1, 2]`."""
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text

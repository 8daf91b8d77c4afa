"""What to evaluate: the `evaluation` section of a config, and the options of `pretrain eval`."""

import itertools
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from .model import LengthScaleKind, TrainedLength
from .section import Count, Natural, NonNegative, Section, StepCount
from .task_names import FILES, HARNESS, OwnTask, generates_text, own_task, parse_task
from .whole_numbers import Tokens, Whole

LONGEST = 1 << 24
_LIMIT = re.compile(r"(cpu|\d{1,4})=(\d{1,15}(?:\.\d+)?[KMG]i?B)", re.IGNORECASE)


def _task(text: str) -> str:
    parse_task(text)
    return text


def device_limits(text: str) -> dict[int | str, str]:
    """Parse a device map into each device's size. `auto` names none."""
    limits: dict[int | str, str] = {}
    for item in () if text == "auto" else text.split(","):
        if not (match := _LIMIT.fullmatch(item.strip())):
            raise ValueError(
                f"cannot read {item!r}; give auto, or the memory that the weights may take on each "
                "GPU and the CPU, as in 0=20GiB,1=20GiB,cpu=60GiB"
            )
        if (device := int(match[1]) if match[1].isdigit() else "cpu") in limits:
            raise ValueError(f"names {device} twice; name each device once")
        limits[device] = match[2]
    return limits


def _device_map(text: str) -> str:
    device_limits(text)  # before a run trains. Only the machine that evaluates knows its devices
    return text


Length = Annotated[Tokens, Field(ge=4, le=LONGEST)]


class Sampling(Section):
    """How generated tokens are chosen. These are also options of `pretrain generate`."""

    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    """Above 0, tasks that generate text sample it. Default: greedy, or an lm-eval task's own."""
    top_k: Count | None = None
    """Sample among this many of the best tokens. Default: all."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Sample among the best tokens that together have this probability. Default: all."""
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    """Above 1, generating avoids tokens of the prompt and the output. Default: none, or DoLa's."""

    @model_validator(mode="after")
    def _samples(self) -> Self:
        if (self.top_k or self.top_p) and not self.temperature:
            raise ValueError("top-k and top-p only affect sampling; give a temperature above 0")
        return self

    def sampling(self) -> dict[str, Any]:
        """The sampling options that were given, by name."""
        return self.model_dump(include=set(Sampling.model_fields), exclude_none=True)


class EvaluationConfig(Sampling):
    tasks: list[Annotated[str, AfterValidator(_task)]] = [
        "perplexity",
        "needle:likelihood",
        "inside",
    ]
    """What `submit`, `sweep` and `demo` evaluate. `[]` ends the chain at the export."""
    lengths: list[Length] = []
    """In tokens, as in `[4k, 64k]`. Default: 1, 2 and 4 times `train.seq_len`."""
    samples: Annotated[Whole, Field(ge=1, le=10**6)] | None = None
    """For each task and length. Default: the task's own."""
    decoders: list[str] = []
    """As `--decoder`. Default: greedy."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Chooses the samples."""
    chat: bool = False
    """Send prompts through the model's chat template."""
    gate_floor: NonNegative | None = None
    """Keep QDecay's gate from falling below this."""
    length_scale: LengthScaleKind | None = None
    """Evaluate with this length scale. Default: the model's own."""
    trained_length: TrainedLength | None = None
    """T in that scale, and what a RoPE scaling stretches. Default: the model's own."""
    rope_scaling: Literal["linear", "ntk", "yarn", "llama3"] | None = None
    """Evaluate with RoPE's frequencies stretched in this way. Default: as the model has them."""
    rope_factor: Annotated[float, Field(gt=1, le=1e9)] | None = None
    """How many times longer that scaling makes the context."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """Default: the model's on a GPU, and float32 on a CPU."""
    batch_tokens: Annotated[Tokens, Field(ge=1)] = 16_384
    """The most tokens in a batch, unless one sample has more."""
    device_map: Annotated[str, AfterValidator(_device_map)] | None = None
    """Spread the model over devices: `auto`, or limits such as `0=20GiB,cpu=60GiB`."""
    corpus: str | None = None
    """Long documents, raw or prepared: perplexity's, in place of validation's, and the needle's."""
    essays: str | None = None
    """RULER's essay haystack, in any form that `prepare` reads. Default: downloaded."""
    squad: str | None = None
    """SQuAD's `dev-v2.0.json`, for `qa_1`. Default: downloaded."""
    hotpotqa: str | None = None
    """`hotpot_dev_distractor_v1.json`, for `qa_2`. Default: downloaded."""
    jobs: Count = 1
    """How many Slurm jobs share the work. An earlier step of `every` gets one."""
    every: StepCount | None = None
    """Steps between evaluations while the run trains. The last step has one too."""
    gpu: Natural | None = None
    """The GPU, from 0, for those that get no Slurm job of their own. Default: the CPU."""

    @model_validator(mode="after")
    def _has_effect(self) -> Self:
        if self.every and not self.tasks:
            raise ValueError("evaluation.every has nothing to do; give evaluation.tasks")
        if self.gpu is not None and not self.every:
            raise ValueError("evaluation.gpu is only for evaluation.every; give both, or neither")
        if bool(self.rope_scaling) != bool(self.rope_factor):
            raise ValueError(
                "a RoPE scaling and its factor go together; give both, or neither, in each of a "
                "sweep's cells too"
            )
        paths: dict[str, Path] = {}
        for own in filter(None, map(own_task, self.tasks)):
            if paths.setdefault(own.path.name, own.path).absolute() != own.path.absolute():
                raise ValueError(f"two files of tasks are called {own.path.name}; rename one")
        tasks = [x for task in self.tasks for x in parse_task(task)]
        if self.sampling() and not any(x[0] == HARNESS or generates_text(*x) for x in tasks):
            names = " and ".join(self.sampling())
            raise ValueError(f"no task generates text, so {names} would have no effect; drop it")
        return self

    def own_tasks(self) -> dict[str, OwnTask]:
        """The user's own tasks, by name."""
        return {x.name: x for x in map(own_task, self.tasks) if x}

    def harness_tasks(self) -> list[str]:
        return [mode for task in self.tasks for name, mode in parse_task(task) if name == HARNESS]

    def files(self) -> dict[str, str]:
        """The paths and URLs that the tasks read, by option."""
        names = {name for task in self.tasks for name, _ in parse_task(task)}
        needed = {x: getattr(self, x) or url for x, (url, users) in FILES.items() if names & users}
        return needed | ({"corpus": self.corpus} if self.corpus and self.tasks else {})

    def decoder_grid(self) -> list[str]:
        """The decoders, with grids expanded: `pcd:beta=1/2,gamma=10/30` is four."""
        found = []
        for name, _, listed in (text.partition(":") for text in self.decoders):
            options = [item.partition("=") for item in listed.split(",") if item]
            axes = [
                [f"{key}{equals}{x}" for x in values.split("/")] for key, equals, values in options
            ]
            found += [f"{name}:{','.join(x)}".rstrip(":") for x in itertools.product(*axes)]
        return list(dict.fromkeys(found))

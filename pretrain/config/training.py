"""The sections that shape a step: `attention`, `train` and `parallel`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from .section import (
    BelowOne,
    Count,
    NonNegative,
    Positive,
    Section,
    Share,
    StepCount,
    StepsOrZero,
    bool_or,
)
from .whole_numbers import Sequences, Steps, Tokens

ContextMethod = Literal["ring", "all_gather", "all_to_all"]


class AttentionConfig(Section):
    backend: Literal["auto", "reference", "cpu", "triton", "flash"] = "auto"
    """The attention backend."""
    tolerance: BelowOne = 1e-5
    """The most softmax mass that pruning may drop from a row. 0 prunes nothing."""


class TrainConfig(Section):
    steps: StepCount = 1000
    """Optimizer steps in the whole schedule."""
    stop_after: StepCount | None = None
    """Save and exit at this step, without changing the schedule."""
    seq_len: Annotated[Tokens, Field(ge=2)] = 4096
    """Tokens in a sequence."""
    global_batch: Annotated[Sequences, Field(ge=1)] = 8
    """Sequences in an optimizer step, over all ranks."""
    micro_batch: Annotated[Sequences, Field(ge=1)] | None = None
    """Sequences in a forward pass on one rank. Default: what fills a GPU; on a CPU, 8K tokens."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` takes attention's and the MLP's matrices, and leaves the rest to AdamW."""
    lr: NonNegative = 3e-4
    """The peak learning rate."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """After the warm-up: a cosine, or a stable rate and then a linear cooldown."""
    warmup: Share = 0.05
    """The share of the steps spent on linear warm-up. A run keeps its own if `steps` changes."""
    warmup_steps: StepsOrZero | None = None
    """The warm-up in steps, in place of that share."""
    cooldown: Share = 0.2
    """With `wsd`, the share of the steps over which the rate falls."""
    cooldown_steps: StepsOrZero | None = None
    """The cooldown in steps, in place of that share."""
    final_lr: Share = 0.1
    """The last learning rate, as a share of `lr`."""
    gate_lr_multiplier: NonNegative = 1.0
    """Scales the learning rate of the gates: the encoding's and local mixing's parameters."""
    gate_weight_decay: NonNegative = 0.0
    """Weight decay of the gates."""
    only_gates: bool = False
    """Train the gates alone. The rest is frozen and has no optimizer state."""
    weight_decay: NonNegative = 0.1
    """For matrices only: norms and biases have none."""
    z_loss: NonNegative = 0.0
    """Adds this times the squared log of the softmax's normaliser to each token's loss."""
    reach_penalty: NonNegative = 0.0
    """The weight of a loss on how far back each query sees. It brings `model.qdecay.cutoff`."""
    reach_penalty_start: BelowOne = 0.5
    """The share of the steps before that penalty begins. A run keeps its own if `steps` changes."""
    beta1: BelowOne = 0.9
    """Adam's first decay rate."""
    beta2: BelowOne = 0.95
    """Adam's second decay rate."""
    clip: NonNegative = 1.0
    """The greatest gradient norm. 0 turns clipping off."""
    spike_sigmas: NonNegative = 0.0
    """Skip a step whose gradient norm is so many standard deviations above the mean. 0 is off."""
    spike_window: Annotated[Steps, Field(ge=4, le=10_000)] = 128
    """How many recent steps give that mean. Nothing is skipped before there are half as many."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type of weights and activations. `auto` is bfloat16 on a GPU, and float32 on a CPU."""
    compile: Annotated[bool | Literal["layers"] | None, bool_or("layers")] = None
    """Fuse norms, encodings, SwiGLU and the loss, or whole `layers`, as a GPU does by default."""
    recompute: Annotated[bool | Literal["keep_attention"], bool_or("keep_attention")] = False
    """Run each layer again in the backward pass; with `keep_attention`, all but attention."""

    @model_validator(mode="after")
    def _phases_fit(self) -> Self:
        if self.steps_of_warmup > self.steps:
            raise ValueError(
                f"train.warmup_steps ({self.warmup_steps}) is above train.steps ({self.steps}); "
                "lower it"
            )
        if self.schedule != "wsd":
            return self
        if self.warmup_steps is None and self.cooldown_steps is None:
            if self.warmup + self.cooldown > 1:
                raise ValueError("train.warmup and train.cooldown add up to more than 1; lower one")
        elif self.steps_of_warmup + self.steps_of_cooldown > self.steps:
            raise ValueError(
                f"the warm-up ({self.steps_of_warmup} steps) and the cooldown "
                f"({self.steps_of_cooldown}) are longer than train.steps ({self.steps}); lower "
                "train.warmup_steps or train.cooldown_steps"
            )
        return self

    @model_validator(mode="after")
    def _optimizer_has_a_use(self) -> Self:
        if self.optimizer == "muon" and self.only_gates:
            raise ValueError("train.only_gates leaves Muon no matrix; set train.optimizer=adamw")
        return self

    @property
    def steps_of_warmup(self) -> int:
        return round(self.warmup * self.steps) if self.warmup_steps is None else self.warmup_steps

    @property
    def steps_of_cooldown(self) -> int:
        given = self.cooldown_steps
        return round(self.cooldown * self.steps) if given is None else given

    @property
    def last_step(self) -> int:
        return min(self.steps, self.stop_after or self.steps)


def _zero_stage(value: Any) -> Any:
    """Read a typed stage as a number, and `null` as `auto`."""
    return {"1": 1, "2": 2, "3": 3, "None": "auto"}.get(str(value), value)


class ParallelConfig(Section):
    data: Count = 1
    """Data-parallel ranks."""
    tensor: Count = 1
    """Tensor-parallel ranks. Above 1, sequence parallelism is on too."""
    context: Count = 1
    """Ranks that share each sequence."""
    context_method: ContextMethod = "ring"
    """How they attend: keys go around a ring, are all gathered, or heads are traded for tokens."""
    pipeline: Count = 1
    """Pipeline stages."""
    zero: Annotated[Literal["auto", 1, 2, 3], BeforeValidator(_zero_stage)] = "auto"
    """The ZeRO stage. `auto` is 1 with a pipeline or several micro-batches, and 2 otherwise."""
    timeout: Positive = 1800.0
    """Seconds that a step may take before the run ends with each rank's stack."""

    @property
    def ranks(self) -> int:
        return self.data * self.tensor * self.context * self.pipeline

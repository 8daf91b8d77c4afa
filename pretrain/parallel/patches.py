"""Everything that patches, or reaches inside, megatron-core and DeepSpeed, each with its reason.

A test fails when a patch is no longer needed: see test_patches.py and test_compiling.py.
The functions that only read or fill DeepSpeed's state are held by the tests of resuming.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime import bf16_optimizer
from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import schedules
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn


def allocate_on_cpu() -> None:
    """Have megatron-core allocate on the CPU. It asks `torch.cuda.current_device()` where to."""
    torch.cuda.current_device = lambda: "cpu"  # type: ignore[assignment, return-value]


def schedule_on_cpu() -> None:
    """Let the pipeline schedule run on a CPU. It makes its token count with `device="cuda"`."""

    class TorchOnCpu:
        def __getattr__(self, name: str) -> Any:
            return getattr(torch, name)

        def zeros(self, shape: list[int], dtype: torch.dtype, device: str) -> Tensor:
            return torch.zeros(shape, dtype=dtype)

    schedules.torch = TorchOnCpu()


def skip_rng_tracker() -> None:
    """Stop megatron-core from keeping CUDA random states, which only dropout would need."""
    tracker = SimpleNamespace(fork=contextlib.nullcontext)
    tensor_parallel.get_cuda_rng_tracker = lambda: tracker
    tensor_parallel.random._get_all_rng_states = tuple
    tensor_parallel.random._set_all_rng_states = lambda: None


def skip_native_builds() -> None:
    """Stop DeepSpeed from probing compilers and building a CPU all-reduce, which takes a minute."""
    deepspeed.ops.__compatible_ops__ = {}


def silence_memory_report() -> None:
    """Stop ZeRO-1 in bfloat16 from printing its memory use two dozen times at any log level."""
    bf16_optimizer.see_memory_usage = lambda *_, **__: None


def add_gradients_without_a_copy() -> None:
    """Have ZeRO-1 add each bfloat16 gradient straight to its float32 sum.

    It would first write a float32 copy: 18 bytes moved a parameter, where 10 give the same bits.
    """

    def add(zero: Any, parameter: Any, group: int, index: int, clear_lp_grads: bool) -> None:
        if (gradient := parameter.grad) is not None:
            parameter._hp_grad = zero.fp32_groups_gradients[group][index].add_(gradient.view(-1))
            zero.fp32_groups_has_gradients[group][index] = True
            if clear_lp_grads:
                gradient.zero_()

    bf16_optimizer.BF16_Optimizer._update_hp_grad = add


def allow_under_zero(optimizer: type) -> None:
    """Add an optimizer to ZeRO's list. It refuses any other, or at best warns in every run."""
    if optimizer not in ZERO_SUPPORTED_OPTIMIZERS:
        ZERO_SUPPORTED_OPTIMIZERS.append(optimizer)


def pass_layer_input_by_position() -> None:
    """Pass a layer its input by position. By name, ZeRO-3's hooks would take the layer for done."""

    def call(layer: nn.Module, hidden_states: Tensor, **options: Any) -> Any:
        return nn.Module.__call__(layer, hidden_states, **options)

    TransformerLayer.__call__ = call


def default_to_the_tensor_group() -> None:
    """Give a row-parallel linear its group without the warning, which ends a compiled graph."""

    def group_or_default(group: Any, is_expert: bool = False) -> Any:
        return parallel_state.get_tensor_model_parallel_group() if group is None else group

    tensor_parallel.layers.get_tensor_model_parallel_group_if_none = group_or_default


def reconcile_tensor_parallelism(engine: Any, sharded: Iterable[nn.Parameter]) -> None:
    """Make DeepSpeed's gradients and their norm right under tensor parallelism.

    First, mark the sharded parameters, or its gradient norm would count only one rank's shard.
    megatron-core marks only the weights that it initialises. Second, sum each replicated
    parameter's gradient over the tensor group, since each rank has seen only its own tokens or
    heads. Those ranks hold the same ZeRO partition, so one all-reduce a step is enough.
    """
    group, step = parallel_state.get_tensor_model_parallel_group(), engine.optimizer.step
    sharded = set(sharded)
    for parameter in sharded:
        parameter.tensor_model_parallel = True  # type: ignore[attr-defined]

    def sum_and_step() -> None:
        if parts := [x for parameter, x in _reduced_gradients(engine) if parameter not in sharded]:
            total = torch.cat([part.flatten() for part in parts])
            dist.all_reduce(total, group=group)
            sums = total.split([part.numel() for part in parts])
            torch._foreach_copy_(parts, list(map(Tensor.view_as, sums, parts)))
        step()

    if group.size() > 1:
        engine.optimizer.step = sum_and_step


def limit_gradient_norm(engine: Any, limit: Callable[[], float]) -> None:
    """Leave weights and optimizer state as they are in a step whose norm is above `limit()`.

    DeepSpeed finds the norm and steps in one call, and skips only if the norm is not finite.
    """
    zero, step = engine.optimizer, engine.optimizer.optimizer.step

    def step_within_limit() -> None:
        if float(zero._global_grad_norm) <= limit():
            step()

    zero.optimizer.step = step_within_limit


def _reduced_gradients(engine: Any) -> Iterator[tuple[nn.Parameter, Tensor]]:
    """Yield this rank's part of each float32 gradient, as the optimizer is about to read it."""
    zero = engine.optimizer
    if isinstance(zero, bf16_optimizer.BF16_Optimizer):
        groups, gradients = zero.bf16_groups, zero.fp32_groups_gradients
    else:
        groups = zero.fp16_groups if _is_stage_3(engine) else zero.params_in_partition
        gradients = zero.averaged_gradients
    for number, parameters in enumerate(groups):
        real = [x for x in gradients[number] if not getattr(x, "_zero_padding", False)]
        yield from zip(parameters, real, strict=False)  # padding at the end may be unmarked


def groups_for_deepspeed() -> SimpleNamespace:
    """Build DeepSpeed's `mpu`. Ring ranks hold the same weights, so they count as replicas."""
    groups = {
        "data": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "model": parallel_state.get_model_parallel_group(),
        "tensor_model": parallel_state.get_tensor_model_parallel_group(),
    }
    getters = {}
    for name, group in groups.items():
        getters[f"get_{name}_parallel_group"] = lambda group=group: group
        getters[f"get_{name}_parallel_rank"] = group.rank
        getters[f"get_{name}_parallel_world_size"] = group.size
    return SimpleNamespace(**getters)


def create_optimizer_state(engine: Any, steps: int) -> None:
    """Make the optimizer's state before its first step, so that a checkpoint can be read into it.

    Each parameter group names its `states`.
    """
    zero, optimizer = engine.optimizer, engine.optimizer.optimizer
    if _is_stage_3(engine):
        flats = enumerate(zero.fp32_partitioned_groups_flat)
        partitions = [(optimizer.param_groups[zero.sub_group_to_group_id[n]], x) for n, x in flats]
    else:
        partitions = [(group, x) for group in optimizer.param_groups for x in group["params"]]
    for group, partition in partitions:
        optimizer.state[partition] = {name: torch.zeros_like(partition) for name in group["states"]}
        optimizer.state[partition]["step"] = partition.new_tensor(float(steps))
    if not _is_stage_3(engine):
        zero._hp_optimizer_states_linked = False
        zero._lazy_init_hp_params_optimizer_state()


def own_fragment(
    engine: Any, parameter: Any, states: Sequence[str]
) -> tuple[int, dict[str, Tensor]] | None:
    """Where this rank's ZeRO partition starts in the flat parameter, and views of its state.

    The public `safe_get_full_*` would gather every tensor onto every rank. A frozen parameter has
    no optimizer state and no float32 copy, and only ZeRO-3 splits it.
    """
    if _is_stage_3(engine):
        start = engine.optimizer.dp_process_group.rank() * len(parameter.ds_tensor)
        if not parameter.requires_grad:
            return start, {"weight": parameter.ds_tensor}
        view = engine.optimizer.get_local_fp32_param
        return start, {"weight": view(parameter, None), **{x: view(parameter, x) for x in states}}
    if not parameter.requires_grad:
        return 0, {"weight": parameter.view(-1)}
    if (mapping := parameter._hp_mapping) is None:
        return None
    views = {"weight": mapping.hp_fragment, **{x: mapping.optim_fragment[x] for x in states}}
    return mapping.lp_fragment_address.start, views


def spread_master_weights(engine: Any) -> None:
    """Copy the float32 master weights into the model, as the end of a step does."""
    zero = engine.optimizer
    if not _is_stage_3(engine):
        zero.update_lp_params()
        return
    zero._partition_all_parameters()
    for group in range(len(zero.fp16_groups)):
        zero._reassign_or_swap_out_partitioned_parameters(group)
    zero._post_step(set())


def float32_gradient(parameter: Any) -> Tensor:
    """Return ZeRO-1's sum of a gradient over the step's micro-batches, before it is reduced."""
    return parameter.grad if parameter.dtype == torch.float32 else parameter._hp_grad


def _is_stage_3(engine: Any) -> bool:
    return engine.zero_optimization_stage() == 3

"""Form megatron-core's process groups, among ranks that have connected."""

import functools
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from pretrain.config.training import ParallelConfig
from pretrain.parallel import patches

from .world import collective_timeout


def form_groups(parallel: ParallelConfig, device: torch.device) -> None:
    if device.type == "cpu":
        patches.allocate_on_cpu()
        patches.schedule_on_cpu()
    patches.skip_rng_tracker()
    patches.skip_native_builds()
    patches.silence_memory_report()
    patches.add_gradients_without_a_copy()
    patches.pass_layer_input_by_position()
    patches.default_to_the_tensor_group()
    sizes = (parallel.tensor, parallel.context, parallel.pipeline)
    _initialise(dist.group.WORLD, *sizes, collective_timeout(parallel))


@functools.lru_cache(1)  # old groups keep their threads, so a process's next run reuses them
def _initialise(
    world: object, tensor: int, context: int, pipeline: int, timeout: timedelta
) -> None:
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=tensor,
        context_parallel_size=context,
        pipeline_model_parallel_size=pipeline,
        create_gloo_process_groups=False,
        distributed_timeout_minutes=timeout / timedelta(minutes=1),
    )

"""Put a model under DeepSpeed: ZeRO, float32 master weights, clipping, skipping bad steps."""

from typing import Any

import deepspeed
import torch
from megatron.core import parallel_state
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from pretrain.config import Config
from pretrain.model.transformer import Transformer
from pretrain.model.weights import is_gate, is_hidden_matrix, shards
from pretrain.parallel import patches
from pretrain.parallel.layout import bucket_size

from .held import held_pieces
from .muon import Muon
from .optimizer import Groups, OptimizerSpec, choose_optimizer


def build_engine(model: Transformer, config: Config) -> Any:
    train, parallel, parameters = config.train, config.parallel, list(shards(model))
    optimizer = choose_optimizer(train)
    groups = _parameter_groups(model, config, optimizer)

    bucket = bucket_size(sum(parameter.numel() for parameter in model.parameters()))
    zero = {"stage": config.zero_stage, "reduce_bucket_size": bucket}
    # Overlap costs a wait for the device after each backward pass, and one replica sends nothing.
    zero["overlap_comm"] = config.zero_stage > 1 and model.replicas.size() > 1
    if config.zero_stage == 3:
        # A layer is gathered whole, since an encoding may use its parts without calling them.
        deepspeed.utils.set_z3_leaf_modules(model, [TransformerLayer])
        zero |= {"stage3_prefetch_bucket_size": bucket, "stage3_max_reuse_distance": 0}
    settings = {
        "train_micro_batch_size_per_gpu": config.micro_batch,
        "gradient_accumulation_steps": config.micro_batches,
        "managed_gradient_accumulation": parallel.pipeline == 1,
        "gradient_clipping": train.clip,
        "bf16": {"enabled": train.dtype == "bfloat16", "immediate_grad_update": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        "timers": {"throughput": {"enabled": False}},  # it waits for the device in each micro-batch
    }
    inner = optimizer.build(groups, train)
    patches.allow_under_zero(type(inner))
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=inner, config=settings, mpu=patches.groups_for_deepspeed()
    )
    sharded = [parameter for parameter, parts in parameters if parts[0].dim is not None]
    patches.reconcile_tensor_parallelism(engine, sharded)
    patches.create_optimizer_state(engine, steps=0)
    if isinstance(inner, Muon):
        weights = (x for x in held_pieces(engine, parameters, optimizer) if x[0].state == "weight")
        stage = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        inner.hold(weights, stage, getattr(torch, train.dtype))
    return engine


def _parameter_groups(model: Transformer, config: Config, optimizer: OptimizerSpec) -> Groups:
    train = config.train
    if train.only_gates:
        model.requires_grad_(False)
    members: dict[str, list[Tensor]] = {"hidden": [], "matrices": [], "vectors": [], "gates": []}
    for parameter, (part, *_) in shards(model):
        if is_gate(part.name):
            members["gates"].append(parameter.requires_grad_())
        elif optimizer.hidden_states and is_hidden_matrix(part):
            members["hidden"].append(parameter)
        elif parameter.requires_grad:
            members["matrices" if parameter.ndim == 2 else "vectors"].append(parameter)
    # ZeRO reduces each group's norm over all stages, so a stage needs every group that another has.
    for kind in ("gates", "matrices") if members["hidden"] else ("gates",):
        if config.parallel.pipeline > 1 and not members[kind]:
            members[kind].append(nn.Parameter(next(model.parameters()).new_zeros(1)))
            model.spares.extend(members[kind])
    decays = {"vectors": 0.0, "gates": train.gate_weight_decay}
    return [
        {
            "params": parameters,
            "weight_decay": decays.get(kind, train.weight_decay),
            "lr_multiplier": train.gate_lr_multiplier if kind == "gates" else 1.0,
            "hidden": kind == "hidden",
            "states": optimizer.states_of(kind == "hidden"),
        }
        for kind, parameters in members.items()
        if parameters
    ]

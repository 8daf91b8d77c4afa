"""Run the first rank's micro-batch at full size as an H100 would, with no GPU, and count its work.

    python tools/rehearse.py CONFIG [KEY=VALUE ...] [--json]

Tensors are on torch's `meta` device, where they have shapes and no values, and the other ranks are
torch's fake process group. Nothing is compiled, and of DeepSpeed only the bytes of ZeRO-1's sums
of gradients count. It exits 1 if a value is read on the host, or a tensor is on the wrong device.
"""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # it warns of the fake group's hooks
os.environ.pop("TRITON_INTERPRET", None)

import numpy as np
import torch
import torch.distributed as dist
from counting import Counting, WrongDeviceError
from torch.testing._internal.distributed.fake_pg import FakeStore

from data_prep.errors import DataError
from decay_attention import backends
from pretrain.cli.arguments import add_config
from pretrain.config import Config
from pretrain.data.batches import Batch, pack
from pretrain.data.loader import RingSharder
from pretrain.data.windows import Window
from pretrain.errors import USER_ERROR, UserError
from pretrain.model.auxiliary_losses import AuxiliaryWeights
from pretrain.model.encoding_trial import try_parts
from pretrain.model.loss import CHUNK_LOGITS
from pretrain.model.user_code import load_user_code
from pretrain.model.weights import is_gate, shards
from pretrain.parallel.imports import importing_frameworks
from pretrain.parallel.layout import check_layout
from pretrain.planning.plan import make_plan
from pretrain.runs.loading import load_config
from pretrain.training.preflight import attention_backend

META = torch.device("meta")
H100 = 90
OPERATIONS_SHOWN = 12


def rehearse(config: Config) -> tuple[str, Counting]:
    """Return the attention backend, and the counts of a forward and a backward pass."""
    check_layout(config)
    plan = make_plan(config)  # first, since an uncompiled model would get a smaller micro-batch
    train = plan.config.train.model_copy(update={"compile": False})
    config = plan.config.model_copy(update={"train": train})
    sizes, custom = plan.model.sizes, load_user_code(config.model).classes
    decays = try_parts(config, sizes, custom)
    with importing_frameworks():
        from pretrain.model.transformer import Transformer
        from pretrain.parallel.groups import form_groups
        from pretrain.training.float32_gates import Float32Gates
        from pretrain.training.forward_backward import run_pipeline_schedule

    with _one_of_many_gpus(config.parallel.ranks):
        form_groups(config.parallel, META)
        backend = attention_backend(config, sizes, decays, META)
        with META:
            model = Transformer(sizes, custom, config, META)
        Float32Gates(model)
        for parameter, (part, *_) in shards(model):  # as the engine would leave them
            parameter.requires_grad_(is_gate(part.name) or not config.train.only_gates)
            parameter.data = parameter.data.to(model.config.params_dtype)
        model.counters.watch_gates = config.tracking.gates_every == 1
        batch = RingSharder(config, 0, backend).shard(_packed_documents(config)).to(META)
        scale = torch.ones((), dtype=torch.float64, device=META)
        weights = AuxiliaryWeights(scale, config.train.reach_penalty)
        with Counting(META.type) as counting:
            run_pipeline_schedule(model, config, [batch], scale, weights)
        if config.zero_stage == 1 and config.train.dtype == "bfloat16":
            with Counting(META.type) as sums:
                _sum_gradients(model)
            counting.bytes_moved += sums.bytes_moved
    return backend, counting


def _sum_gradients(model: torch.nn.Module) -> None:
    """Add each gradient to a float32 total, by the method that ZeRO-1 calls in a backward pass."""
    from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

    parameters = list(model.parameters())
    zero = SimpleNamespace(
        fp32_groups_gradients=[[x.new_empty(x.numel(), dtype=torch.float32) for x in parameters]],
        fp32_groups_has_gradients=[[False] * len(parameters)],
        autoep_folding_tp_group=None,
    )
    for index, parameter in enumerate(parameters):
        BF16_Optimizer._update_hp_grad(zero, parameter, 0, index, clear_lp_grads=False)


@contextlib.contextmanager
def _one_of_many_gpus(ranks: int) -> Iterator[None]:
    """Make `meta` pass for a GPU."""
    from pretrain.parallel import patches

    class Autocast(torch.autocast):
        def __init__(self, device_type: str, *args: Any, **kwargs: Any) -> None:
            super().__init__("cpu" if device_type == META.type else device_type, *args, **kwargs)

    patches.schedule_on_cpu()
    dist.init_process_group("cpu:fake,meta:fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        with (
            mock.patch.object(torch.cuda, "current_device", lambda: META.type),
            mock.patch.object(torch, "autocast", Autocast),
            mock.patch.object(backends, "architecture", lambda x: H100 if x == META else 0),
            mock.patch.dict(CHUNK_LOGITS, meta=CHUNK_LOGITS["cuda"]),
        ):
            yield
    finally:
        dist.destroy_process_group()


def _packed_documents(config: Config) -> Batch:
    """A batch with a short document and a long one in each row, so that every hop has work."""
    length = config.train.seq_len
    tokens = np.zeros(length, np.int64)
    window = Window(tokens, tokens, np.arange(length) == 1)
    return pack([window] * config.micro_batch, length)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_config(parser)
    parser.add_argument("--json", action="store_true", help="print the totals as JSON")
    options = parser.parse_intermixed_args(arguments)
    try:
        backend, counting = rehearse(load_config(options.config, options.overrides))
    except (UserError, DataError) as error:
        print(f"rehearse: {error}", file=sys.stderr)
        return USER_ERROR
    except WrongDeviceError as error:
        print(f"{error}; make it a buffer, or build it on the inputs' device", file=sys.stderr)
        return 1

    if options.json:
        print(json.dumps(counting.totals() | {"backend": backend}))
    else:
        print(f"One micro-batch on rank 0, uncompiled, by the {backend} backend:")
        for name, count in counting.totals().items():
            print(f"{count:18,}  {name}")
        print("Launched most often:")
        for name, count in counting.launches.most_common(OPERATIONS_SHOWN):
            print(f"{count:18,}  {name}")
    for place, count in counting.host_reads.items():
        print(f"{place} reads a value on the host ({count:,} in all)", file=sys.stderr)
    return int(bool(counting.host_reads))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

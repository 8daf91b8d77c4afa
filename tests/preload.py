"""What the tests' ranks would each import. They are forked from a process that has done so."""

import contextlib
import importlib

from pretrain.parallel.imports import importing_frameworks

MODULES = (
    *("pytest", "hypothesis", "tests.pretrain.small_runs", "decay_attention.cpu.backend"),
    *("pretrain.training.train", "pretrain.training.loop", "pretrain.hf.loading"),
    # These come with the first model and the first engine.
    *("megatron.core.transformer.moe.experts", "deepspeed.module_inject.auto_ep_layer"),
    "deepspeed.runtime.zero.muon.muon_optimizer",
)

with importing_frameworks():
    for name in MODULES:
        with contextlib.suppress(ModuleNotFoundError):  # in another version of a library
            importlib.import_module(name)

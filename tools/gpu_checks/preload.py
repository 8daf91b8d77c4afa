"""With --small, the sections are forked from a process that has imported this."""

import contextlib
import importlib

import torch

from tests.kernels.interpreter import speed_up

speed_up()
# Graphs are traced and differentiated as on a GPU. Building C++ from them would take minutes.
torch.compiler.set_stance(force_backend="aot_eager")
with contextlib.suppress(ImportError):  # the sections that need the missing library will say so
    for name in ("tests.preload", "train_peers", "pretrain.hf.exporting.export"):
        importlib.import_module(name)

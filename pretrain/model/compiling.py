"""torch.compile for code that reads parameters, wherever ZeRO has put them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

ALIGNMENT = 16  # bytes
# Each kind of layer takes a graph for each pass of recompute, with and without the reach penalty,
# and for validation and the probe. Past Dynamo's limit of 8, the rest would run uncompiled.
_MOST_GRAPHS = 64


def compile_aligned(function: Callable[..., Any], *modules: nn.Module) -> Callable[..., Any]:
    """Compile a function that reads the parameters of `modules`.

    All layers share its graph. If a parameter was aligned in the first, the graph's GPU kernels
    assume that it is in all, and nothing checks. But ZeRO packs parameters end to end, so one whose
    size is odd shifts all that follow. Those are copied for each call.
    """
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_GRAPHS)
    compiled = torch.compile(function, dynamic=False)  # a run has one shape
    return with_parameters(compiled, _aligned, *modules)


def with_parameters(
    function: Callable[..., Any], change: Callable[[Any], Tensor], *modules: nn.Module
) -> Callable[..., Any]:
    """Wrap `function`, so that during a call each parameter of `modules` is `change` of itself."""
    # torch.func.functional_call does the same, but searches the modules several times in each call.
    places = [
        (owner, name)
        for owner in nn.ModuleList(modules).modules()
        for name, _ in owner.named_parameters(recurse=False, remove_duplicate=False)
    ]

    def wrapper(*arguments: Any, **options: Any) -> Any:
        originals = [(x._parameters, name, x._parameters[name]) for x, name in places]
        try:
            for parameters, name, original in originals:
                parameters[name] = change(original)  # type: ignore[assignment]
            return function(*arguments, **options)
        finally:
            for parameters, name, original in originals:
                parameters[name] = original

    return wrapper


def _aligned(parameter: Tensor) -> Tensor:
    # A view, since a Parameter in one layer and a Tensor in the next would take a graph each.
    return parameter.clone() if parameter.data_ptr() % ALIGNMENT else parameter.view_as(parameter)

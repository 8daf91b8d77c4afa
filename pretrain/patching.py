"""Changes to a model that last only as long as a `with` block."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    inherited = name not in vars(owner) and name not in getattr(owner, "_buffers", ())
    before = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextmanager
def hidden(owner: Any, name: str) -> Iterator[None]:
    """Hide an attribute within the block. What the block sets there is dropped."""
    before = {name: vars(owner).pop(name)} if name in vars(owner) else {}
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        vars(owner).update(before)


def forward_through(
    model: Any, call: Callable[[Callable[..., Any], dict[str, Any]], Any]
) -> AbstractContextManager[None]:
    """Turn each `model(...)` into `call(forward, inputs)`, with all inputs by name."""
    forward = model.forward
    names = list(inspect.signature(forward).parameters)

    @functools.wraps(forward)  # `generate` reads the signature
    def wrapper(*unnamed: Any, return_dict: bool | None = None, **inputs: Any) -> Any:
        output = call(forward, dict(zip(names, unnamed, strict=False), **inputs, return_dict=True))
        return output.to_tuple() if return_dict is False else output

    return replaced(model, "forward", wrapper)


def cache_in(inputs: dict[str, Any]) -> Any:
    """The cache among a call's `inputs`, under either of transformers' names for it."""
    return inputs["cache"] if inputs.get("cache") is not None else inputs.get("past_key_values")

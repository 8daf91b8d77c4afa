"""Try the encoding and local mixing on a few tokens, to name faults before any rank starts."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from decay_attention import attention
from pretrain.config import Config
from pretrain.errors import UserError

from .architecture import Architecture, UserClasses
from .encoding_rules import BY_HEAD, BY_TOKEN, DiffersError, Results, Rules, TokenInputs, results_of
from .user_code import describe_failure


def try_parts(config: Config, sizes: Architecture, custom: UserClasses) -> list[bool]:
    """Run each layer's parts as the last tensor-parallel rank would. Return which layers decay."""
    train, ranks = config.train, config.parallel.tensor
    dtype, decays, has_gates, learns_rate = getattr(torch, train.dtype), [], False, False

    def tried(key: str, layer: int) -> Results:
        nonlocal has_gates
        part = getattr(sizes, f"build_{key}")(layer, custom.get(key), ranks - 1, ranks)
        if not all(parameter.requires_grad for parameter in part.parameters()):
            raise ValueError("a frozen parameter is not saved; make it a buffer")
        has_gates |= bool(list(part.parameters()))
        inputs = TokenInputs.random(sizes, getattr(part, "lookback", 0)).of_rank(ranks - 1, ranks)
        inputs = TokenInputs._make(x.to(dtype) if x.is_floating_point() else x for x in inputs)
        results = results_of(key, part, inputs)
        (_check_encoded if key == "encoding" else _check_mixed)(results, inputs)
        return results

    for layer in range(sizes.layers):
        if sizes.local_mixing != "none":
            with _blaming(config, "local_mixing"):
                tried("local_mixing", layer)
        with _blaming(config, "encoding"):
            rate = tried("encoding", layer)["rate"]
        decays.append(rate is not None)
        learns_rate |= rate is not None and rate.requires_grad
    if train.only_gates and not has_gates:
        raise UserError(
            f"train.only_gates: {sizes.encoding_label} has no parameters; choose a gated encoding"
        )
    if train.reach_penalty and not learns_rate:
        raise UserError(
            f"train.reach_penalty: {sizes.encoding_label} has no learned rate to penalise; set it "
            "to 0, or choose an encoding such as alibi+qdecay"
        )
    return decays


def check_sharding(config: Config, sizes: Architecture, custom: UserClasses) -> None:
    """Refuse a class with which this layout would train another model than one process does."""
    for key in custom:
        for name, test, remedy in (
            ("context", Rules.ring, BY_TOKEN[key]),
            ("tensor", Rules.heads, BY_HEAD),
        ):
            if (ranks := getattr(config.parallel, name)) == 1:
                continue
            with _blaming(config, key), torch.no_grad():
                try:
                    test(Rules(sizes, key, custom))
                except DiffersError as error:
                    raise UserError(
                        f"model.{key}: {error}, so {getattr(sizes, key)} would train wrongly under "
                        f"parallel.{name}={ranks}. Set that to 1, or {remedy}"
                    ) from None


@contextlib.contextmanager
def _blaming(config: Config, key: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        own = config.model.user_classes.get(key)
        raise UserError(
            f"model.{key}: {describe_failure(error, own[0]) if own else error}"
        ) from None


def _check_mixed(results: dict[str, Any], inputs: TokenInputs) -> None:
    for name, found in results.items():
        if found.shape != (shape := getattr(inputs, name)[:, :, :, -1].shape):
            raise ValueError(f"{name} must keep its shape, {list(shape)}; got {list(found.shape)}")


def _check_encoded(results: dict[str, Any], inputs: TokenInputs) -> None:
    q, k, rate, exposure, tick, loss = results.values()
    v, shape = inputs.v[:, :, :, -1], list(q.shape[:3])
    if rate is None and (exposure is not None or tick is not None):
        raise ValueError("exposure and tick have no effect without a rate; return one too")
    if tick is not None and (list(tick.shape) != shape or (tick < 0).any()):
        raise ValueError(f"tick must be ≥ 0 and {shape}; got {list(tick.shape)}")
    if loss is not None and list(loss.shape) != shape:
        raise ValueError(
            f"auxiliary_loss must be [batch, own heads, tokens] = {shape}; got {list(loss.shape)}"
        )
    attention(q.to(v.dtype), k.to(v.dtype), v, rate=rate, exposure=exposure, backend="reference")

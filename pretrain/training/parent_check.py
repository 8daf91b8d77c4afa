"""Before a run's first step, tell whether its attention has changed the model of `init_from`."""

import contextlib
from collections.abc import Iterator

import torch

from pretrain.checkpoint.format import Checkpoint
from pretrain.config.encoding_parts import BUILTIN_ENCODINGS, name_of, parts_of
from pretrain.config.model import shortest_pattern
from pretrain.model.architecture import Architecture
from pretrain.patching import replaced
from pretrain.runs.init_from import changed_options

from .preflight import RunSpec
from .state import probe
from .trainer import Trainer

_LOSS_LIMIT = 0.01  # nats
_LOGITS_LIMIT, _ROUNDING_MARGIN = 1e-3, 5  # relative; the margin is in units of the dtype's eps


def starts_a_retrofit(spec: RunSpec) -> bool:
    """Whether this job starts from `init_from`, with another attention than that model has."""
    if spec.parent is None:
        return False
    old, new = spec.parent.architecture, spec.architecture
    same_names = (old.encodings, old.local_mixing) == (new.encodings, new.local_mixing)
    same_code = spec.parent.user_sources() == spec.user_code.sources
    return not (same_names and same_code) or bool(changed_options(old, new))


def changed_parent_warning(trainer: Trainer) -> str | None:
    """Return a warning if the model's logits are not its parent's. All ranks call this."""
    spec, parent = trainer.spec, trainer.spec.parent
    assert parent is not None
    old, new = parent.architecture, spec.architecture
    theirs, ours = parent.user_sources(), spec.user_code.sources
    for key in theirs:
        if (theirs[key], getattr(old, key)) != (ours.get(key), getattr(new, key)):
            return (
                f"Warning: the {key.replace('_', ' ')} is not that of {parent.path}, whose own "
                "code is never run, so their logits were not compared. Compare the first loss "
                "with its last."
            )
    batch = trainer.loader.training(trainer.step + 1).micro_batches[:1]
    with torch.compiler.set_stance("force_eager"):
        loss, logits = trainer.mean_loss(batch), probe(trainer).logits
        with _parents_attention(trainer, parent):
            old_loss, old_logits = trainer.mean_loss(batch), probe(trainer).logits
    eps = torch.finfo(getattr(torch, spec.config.train.dtype)).eps
    limit = max(_LOGITS_LIMIT, _ROUNDING_MARGIN * eps) * old_logits.norm()
    if abs(loss - old_loss) <= _LOSS_LIMIT and (logits - old_logits).norm() <= limit:
        return None
    return (
        f"Warning: this changes the logits of {parent.path}. On the first micro-batch the loss is "
        f"{loss:.3f}, and was {old_loss:.3f}. To keep them, {_remedy(old, new)}."
    )


@contextlib.contextmanager
def _parents_attention(trainer: Trainer, parent: Checkpoint) -> Iterator[None]:
    """Give the layers the parent's attention, by hooks: ZeRO-3 must meet no unknown parameter."""
    sizes, group = parent.architecture, trainer.model.tensor_group
    custom = (
        trainer.spec.user_code.classes["encoding"] if "encoding" in sizes.user_classes else None
    )
    with contextlib.ExitStack() as stack:
        for layer in trainer.model.attention_layers():
            old = sizes.build_encoding(layer.layer, custom, group.rank(), group.size())
            prefix = f"model.layers.{layer.layer}.self_attn.encoding"
            for name, parameter in old.named_parameters(prefix):
                parameter.data.copy_(parent.read(name))
            old.to(trainer.device)
            hook = layer.encoding.register_forward_hook(lambda _, x, __, old=old: old(*x))
            stack.enter_context(hook)
            stack.enter_context(replaced(layer, "window", sizes.window(layer.layer)))
            if sizes.local_mixing == "none" and layer.local_mixing is not None:
                unmixed = layer.local_mixing.register_forward_hook(
                    lambda _, x, __: [vectors.now for vectors in x[1:]]
                )
                stack.enter_context(unmixed)
        yield


def _remedy(old: Architecture, new: Architecture) -> str:
    kept = [_keeping(*names) for names in zip(old.encodings, new.encodings, strict=True)]
    steps = [f"use {_setting(shortest_pattern(kept))}"] * (kept != new.encodings)
    if changes := changed_options(old, new):
        steps.append(f"undo this: {'; '.join(changes)}")
    if old.local_mixing != new.local_mixing:
        is_own = "local_mixing" in new.user_classes
        steps.append(
            "have your local mixing start as the identity"
            if is_own
            else "keep model.local_mixing_options.identity=true"
        )
    if new.encoding not in (*BUILTIN_ENCODINGS, old.encoding):
        rotates = any(parts_of(name).rotation for name in old.encodings)
        steps.append("rotate with `Rope(site, **site.rope)`" if rotates else "rotate nothing")
        steps.append("start any decay of yours near 0")
    return ", and ".join(steps) or "lower model.decay.strength or model.gape.strength to near 0"


def _keeping(old: str, new: str) -> str:
    """The encoding with the rotation of `old`, and the decay of `new` if that can be added."""
    before, after = parts_of(old), parts_of(new)
    if new not in BUILTIN_ENCODINGS:  # a user's class can be made to match one kind of layer
        return old if old == "nope" else new
    if old not in BUILTIN_ENCODINGS or before.decays:
        adds_a_gate = after._replace(gate=None, composed=False) == before._replace(composed=False)
        return new if adds_a_gate and before.decay else old
    kept = after.over(before.rotation)
    return new if kept == after else name_of(kept)


def _setting(pattern: list[str]) -> str:
    if len(pattern) == 1:
        return f"model.encoding={pattern[0]}"
    return f"model.layer_encodings=[{','.join(pattern)}]"

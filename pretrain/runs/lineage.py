"""The model that a run takes from the checkpoint before it: its own, or that of `init_from`."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import torch

from pretrain.checkpoint.finding import (
    checkpoint_path,
    checkpoint_paths,
    find_checkpoint,
    latest_checkpoint,
)
from pretrain.checkpoint.format import Checkpoint
from pretrain.config import Config
from pretrain.config.encoding_parts import BUILTIN_ENCODINGS, parts_of
from pretrain.config.model import split_encoding
from pretrain.config.run import flattened
from pretrain.errors import UserError
from pretrain.model.architecture import Architecture
from pretrain.model.user_encoding import UserEncoding

from .planned import Planned, read_planned

Parent = Checkpoint | Planned

_FREE_ON_RESUME = ("seed", "length_scale", "trained_length")
_FREE_ON_INIT = (
    *_FREE_ON_RESUME,
    *("encoding", "encoding_options", "builtin_options", "layer_encodings", "layer_windows"),
)
_RETROFIT_STRENGTH = 1e-3  # nats over the span, so that an added decay changes nothing yet
_RETROFIT_GAIN = 100.0  # since it then has to grow by orders of magnitude


def find_parent(config: Config) -> Checkpoint:
    assert config.init_from is not None
    parent = find_checkpoint(config.init_from, config.init.step, verify=False)
    if parent is None and config.init.model:
        raise UserError(
            f"{config.init.model} is not imported yet; run `pretrain fetch` on this config"
        )
    if parent is None:
        raise UserError(
            f"init_from: {config.init_from} has no checkpoint; give a run, one of its checkpoints, "
            "or the folder that `pretrain import MODEL --out DIR` writes"
        )
    return parent


def expected_parent(config: Config) -> Parent:
    """`find_parent`, or for a run that is submitted and lacks that checkpoint, its plan."""
    run, step = config.init_from, config.init.step
    assert run is not None
    is_saved = checkpoint_paths(run) if step is None else checkpoint_path(run, step).exists()
    return (None if is_saved else read_planned(run)) or find_parent(config)


def find_start(config: Config) -> Checkpoint:
    """For a config with `init_from`: the run's own newest checkpoint, or else that one's.

    Once a run has a checkpoint it needs `init_from` no longer, which may well have been deleted.
    """
    return latest_checkpoint(config.run_dir) or find_parent(config)


def inherited_model(config: Config, stated: dict[str, Any]) -> dict[str, Any]:
    """Defaults for the `model.` keys, given those that the user has `stated`."""
    before = latest_checkpoint(config.run_dir) or expected_parent(config)
    model = flattened(before.settings["model"], "model.")
    old = model["model.encoding"]
    new = str(stated.get("model.encoding", old))
    # A checkpoint must never choose which code runs.
    if split_encoding(old)[0] and "model.encoding" not in stated:
        raise UserError(
            f"init_from: {before.path} has an encoding of its own; name your copy of it, as in "
            f"model.encoding={old}"
        )
    if split_encoding(new)[1] != before.architecture.encoding:
        model = {k: v for k, v in model.items() if not k.startswith("model.encoding_options.")}
    model.pop("model.trained_length", None)  # this run may train longer: see `trained_length`
    pattern = stated.get("model.layer_encodings", model.get("model.layer_encodings"))
    same_class = split_encoding(old)[0] and split_encoding(new)[1] == before.architecture.encoding
    if "model.encoding" in stated and not same_class and "model.layer_encodings" not in stated:
        model["model.layer_encodings"] = pattern = []  # it would override the new encoding
    return model | _retrofit(config, stated, before, list(map(str, pattern or [new])))


def _retrofit(
    config: Config, stated: dict[str, Any], before: Parent, names: list[str]
) -> dict[str, Any]:
    """A decay that is added starts near 0, and can grow fast."""
    old, new = ([parts_of(name) for name in x] for x in (before.architecture.encodings, names))
    keys: dict[str, Any] = {}
    gain = max(1.0, _RETROFIT_GAIN / max(1.0, config.train.gate_lr_multiplier))  # they multiply
    if any(x.gate == "gape" for x in new) and not any(x.gate == "gape" for x in old):
        if before.first_seq_len is None and stated.get("model.gape.span") is None:
            raise UserError(
                "model.gape.span is needed to add GAPE to an imported model; give the length that "
                "it was trained at"
            )
        keys["model.gape.span"] = before.first_seq_len
        keys |= {"model.gape.strength": _RETROFIT_STRENGTH, "model.gape.gain": gain}
    if any(x.composed for x in new) and not any(x.decays for x in old):
        keys["model.decay.strength"] = _RETROFIT_STRENGTH / config.train.seq_len
        if stated.get("model.decay.strength", True) is not None:
            keys["model.decay.gain"] = gain
    return keys


def trained_length(config: Config, architecture: Architecture, before: Checkpoint) -> int | None:
    """The longest sequences that the model will have been trained on, if that is known."""
    if config.model.trained_length:
        return config.model.trained_length
    if earlier := before.architecture.trained_length:
        return max(earlier, config.train.seq_len)
    if architecture.length_scale != "none":
        raise UserError(
            f"model.length_scale needs the length that {before.path} was first trained at, which "
            "an import does not tell; give it as model.trained_length"
        )
    return None


def unsaved_length_scale(architecture: Architecture, last: Checkpoint) -> str | None:
    """For a run with no step left, and so no checkpoint to come: a notice if its scale is new."""
    now, stored = (
        (x.length_scale, x.length_scale != "none" and x.trained_length)
        for x in (architecture, last.architecture)
    )
    if now == stored:
        return None
    return (
        f"{last.path} is finished and keeps its length scale ({stored[0]}). To use another, give "
        "--length-scale to export, generate or eval, or set evaluation.length_scale."
    )


def check_parent(
    config: Config, architecture: Architecture, user: UserEncoding | None, parent: Parent
) -> None:
    old = parent.architecture
    has_slopes = any(x not in BUILTIN_ENCODINGS or parts_of(x).decay for x in old.encodings)
    free = _FREE_ON_INIT if has_slopes else (*_FREE_ON_INIT, "slope_order")
    changes = model_changes(old, architecture, free)
    # Another gain would give the stored γ another meaning.
    options = changed_options(old, architecture)
    if any(name.endswith((".strength", ".factor")) for name in parent.names()):
        changes += [x for x in options if x.startswith(("model.gape.gain", "model.decay.gain"))]
    wanted = {stored_name(x, parent): shape for x, shape in gate_shapes(architecture, user).items()}
    lost = [x for x in parent.names() if ".encoding." in x and wanted.get(x) != parent.shape(x)]
    if lost:
        changes.append(f"model.encoding {architecture.encoding_label} has no place for {lost[0]}")
    if changes:
        raise UserError(
            f"cannot start from {parent.path}: {'; '.join(changes)}. Leave these keys out, "
            "and they are taken from it"
        )
    if config.init.optimizer and not parent.has_optimizer_state:
        raise UserError(f"init.optimizer: {parent.path} has weights only; set it to false")


def gate_shapes(sizes: Architecture, user: UserEncoding | None) -> dict[str, tuple[int, ...]]:
    """Of the encoding's parameters, by name."""
    shapes = {}
    for layer in range(sizes.layers):
        encoding = sizes.build_encoding(layer, user.cls if user else None, torch.float32)
        for name, x in encoding.named_parameters(f"model.layers.{layer}.self_attn.encoding"):
            shapes[name] = tuple(x.shape)
    return shapes


def changed_options(old: Architecture, new: Architecture) -> list[str]:
    """How the windows differ, and the options that both encodings have."""

    def options(sizes: Architecture) -> dict[str, Any]:
        is_builtin = sizes.encoding in BUILTIN_ENCODINGS
        sections = sizes.encoding_options if is_builtin else sizes.builtin_options
        own = {} if is_builtin else {"encoding_options": str(sizes.encoding_options)}
        return flattened(sections | own | {"layer_windows": sizes.layer_windows}, "model.")

    before, now = options(old), options(new)
    return differences(*({key: x[key] for key in before if key in now} for x in (before, now)))


def stored_name(name: str, checkpoint: Parent) -> str:
    """A parameter's name in `checkpoint`. Each part put around a decay adds `decay.` to its own."""
    if checkpoint.architecture.encoding not in BUILTIN_ENCODINGS:
        return name
    names = (re.sub(r"\.encoding(\.decay)*", ".encoding" + ".decay" * n, name) for n in range(3))
    return next(filter(checkpoint.has, names), name)


def model_changes(
    old: Architecture, new: Architecture, free: Sequence[str] = _FREE_ON_RESUME
) -> list[str]:
    fields = map(dataclasses.asdict, (old, new))
    before, now = (flattened({k: x[k] for k in x if k not in free}, "model.") for x in fields)
    return differences(before, now)


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{key} was {before.get(key)} and is {now.get(key)}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]

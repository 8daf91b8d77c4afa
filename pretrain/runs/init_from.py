"""The model that a run takes from the checkpoint before it: its own, or that of `init_from`."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import torch

from pretrain.checkpoint.finding import find_checkpoint, latest_checkpoint
from pretrain.checkpoint.format import Checkpoint
from pretrain.checkpoint.paths import checkpoint_path, checkpoint_paths
from pretrain.config import Config
from pretrain.config.encoding_parts import BUILTIN_ENCODINGS, parts_of
from pretrain.config.model import split_class
from pretrain.config.model_options import BUILTIN_MIXINGS, USER_KEYS
from pretrain.config.run import flattened
from pretrain.errors import UserError
from pretrain.model.architecture import Architecture
from pretrain.model.user_code import UserCode
from pretrain.model.weights import is_gate

from .planned import Planned, read_planned

Parent = Checkpoint | Planned

_FREE_ON_RESUME = ("seed", "length_scale", "cutoff", "trained_length")
_FREE_ON_INIT = (
    *_FREE_ON_RESUME,
    *("encoding", "encoding_options", "builtin_options", "layer_encodings", "layer_windows"),
    "protected",
)
_RETROFIT_STRENGTH = 1e-3  # nats over the span, so that an added decay changes nothing yet
_RETROFIT_GAIN = 100.0  # since it then has to grow by orders of magnitude
_RETROFIT_PROTECTED = 4  # as many as StreamingLLM keeps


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
    """The checkpoint of `init_from`, or the plan of a submitted run that has yet to write it."""
    run, step = config.init_from, config.init.step
    assert run is not None
    is_saved = checkpoint_paths(run) if step is None else checkpoint_path(run, step).exists()
    return (None if is_saved else read_planned(run)) or find_parent(config)


def find_start(config: Config) -> Checkpoint:
    """The run's own newest checkpoint, or else that of `init_from`.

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
    for key in (f"model.{x}" for x in USER_KEYS):
        if split_class(model.get(key, ""))[0] and key not in stated:
            raise UserError(
                f"init_from: {before.path} has a class of its own; name your copy of it, as in "
                f"{key}={model[key]}"
            )
    if split_class(new)[1] != before.architecture.encoding:
        model = {k: v for k, v in model.items() if not k.startswith("model.encoding_options.")}
    if stated.get("model.local_mixing") == "none":  # `check_parent` then says what is wrong
        model = {k: v for k, v in model.items() if not k.startswith("model.local_mixing_options.")}
    model.pop("model.trained_length", None)  # this run may train longer: see `continued_from`
    pattern = stated.get("model.layer_encodings", model.get("model.layer_encodings"))
    same_class = split_class(old)[0] and split_class(new)[1] == before.architecture.encoding
    if "model.encoding" in stated and not same_class and "model.layer_encodings" not in stated:
        model["model.layer_encodings"] = pattern = []  # it would override the new encoding
    return model | _retrofit(config, stated, before, list(map(str, pattern or [new])))


def _retrofit(
    config: Config, stated: dict[str, Any], before: Parent, names: list[str]
) -> dict[str, Any]:
    """Defaults for what is added to a trained model, so that at first it changes nothing."""
    old, new = ([parts_of(name) for name in x] for x in (before.architecture.encodings, names))
    keys: dict[str, Any] = {}
    mixing = stated.get("model.local_mixing", "none")
    if before.architecture.local_mixing == "none" != mixing and mixing in BUILTIN_MIXINGS:
        keys["model.local_mixing_options.identity"] = True
    if _may_decay(names) and not _may_decay(before.architecture.encodings):
        keys["model.decay.protected"] = _RETROFIT_PROTECTED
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


def _may_decay(encodings: list[str]) -> bool:
    return any(x not in BUILTIN_ENCODINGS or parts_of(x).decays for x in encodings)


def continued_from(config: Config, architecture: Architecture, before: Checkpoint) -> Architecture:
    """Add what the model's past decides: its trained length, and an earlier penalty's cutoff."""
    model, old = config.model, before.architecture
    length = model.trained_length
    if old.trained_length and not length:
        length = max(old.trained_length, config.train.seq_len)
    keeps_cutoff = old.cutoff and model.qdecay.cutoff is None and model.takes_cutoff
    cutoff = old.cutoff if keeps_cutoff else architecture.cutoff
    needs = {
        "model.length_scale": architecture.length_scale != "none",
        "train.reach_penalty": config.train.reach_penalty,
        "model.qdecay.cutoff": cutoff,
    }
    if not length and (key := next(filter(needs.get, needs), None)):
        raise UserError(
            f"{key} needs the length that {before.path} was first trained at, which an import "
            "does not tell; give it as model.trained_length"
        )
    return dataclasses.replace(architecture, trained_length=length, cutoff=cutoff)


def unsaved_length_scale(architecture: Architecture, last: Checkpoint) -> str | None:
    """A notice that the length scale or the cutoff is new, for a run with no checkpoint to come."""
    if architecture.cutoff != last.architecture.cutoff:
        return (
            f"{last.path} is finished and keeps its cutoff ({last.architecture.cutoff:g}). To use "
            "another, export it, and edit `cutoff` in the export's config.json."
        )
    now, stored = (
        (x.length_scale, x.reads_trained_length and x.trained_length)
        for x in (architecture, last.architecture)
    )
    if now == stored:
        return None
    return (
        f"{last.path} is finished and keeps its length scale ({stored[0]}). To use another, give "
        "--length-scale to export, generate or eval, or set evaluation.length_scale."
    )


def check_parent(
    config: Config, architecture: Architecture, user: UserCode, parent: Parent
) -> None:
    old = parent.architecture
    has_slopes = any(x not in BUILTIN_ENCODINGS or parts_of(x).decay for x in old.encodings)
    free: Sequence[str] = _FREE_ON_INIT if has_slopes else (*_FREE_ON_INIT, "slope_order")
    if old.local_mixing == "none":
        free = (*free, "local_mixing", "local_mixing_options")
    changes = model_changes(old, architecture, free)
    # Another gain would give the stored γ another meaning.
    options = changed_options(old, architecture)
    if any(name.endswith((".strength", ".factor")) for name in parent.names()):
        changes += [x for x in options if x.startswith(("model.gape.gain", "model.decay.gain"))]
    wanted = {stored_name(x, parent): shape for x, shape in gate_shapes(architecture, user).items()}
    lost = [x for x in parent.names() if is_gate(x) and wanted.get(x) != parent.shape(x)]
    if lost:
        owner = f"model.encoding {architecture.encoding_label}"
        if ".local_mixing." in lost[0]:
            owner = f"model.local_mixing {architecture.local_mixing}"
        changes.append(f"{owner} has no place for {lost[0]}")
    if changes:
        raise UserError(
            f"cannot start from {parent.path}: {'; '.join(changes)}. Leave these keys out, "
            "and they are taken from it"
        )
    if config.init.optimizer and not parent.has_optimizer_state:
        raise UserError(f"init.optimizer: {parent.path} has weights only; set it to false")


def gate_shapes(sizes: Architecture, user: UserCode) -> dict[str, tuple[int, ...]]:
    """The shapes of the encodings' and local mixings' parameters, by name."""
    return {
        name: tuple(parameter.shape)
        for layer in range(sizes.layers)
        for name, parameter in sizes.build_parts(
            layer, user.classes, torch.float32
        ).named_parameters(layer)
        if is_gate(name)
    }


def changed_options(old: Architecture, new: Architecture) -> list[str]:
    """How the windows differ, and the options that both encodings have."""

    def options(sizes: Architecture) -> dict[str, Any]:
        is_builtin = sizes.encoding in BUILTIN_ENCODINGS
        sections = sizes.encoding_options if is_builtin else sizes.builtin_options
        own: dict[str, Any] = (
            {} if is_builtin else {"encoding_options": str(sizes.encoding_options)}
        )
        own |= {"decay.protected": sizes.protected} if _may_decay(sizes.encodings) else {}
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
    return [x.replace("model.protected", "model.decay.protected") for x in differences(before, now)]


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{key} was {before.get(key)} and is {now.get(key)}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]

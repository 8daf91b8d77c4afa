"""Give a length scale or a RoPE scaling to a model that exists, whatever wrote it."""

import dataclasses
import importlib
from typing import Any, NamedTuple

import torch
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from pretrain.config.encoding_parts import BUILTIN_ENCODINGS
from pretrain.config.model import SCALING_KEYS
from pretrain.decoding.patching import replaced
from pretrain.errors import UserError
from pretrain.model.architecture import Architecture
from pretrain.model.encoding import Encoding
from pretrain.model.rope_scaling import RopeScaling

from .exporting.bundle import ENTRY
from .exporting.config import own_config
from .importing.import_model import checked_architecture
from .modeling import modeling_decay
from .modeling.configuration_decay import DecayConfig
from .origin import TOKEN_IDS
from .strict_loading import load_whole


class Rescaling(NamedTuple):
    """The flags of the same names; `kind` is `--length-scale`. None keeps what the model has."""

    kind: str | None = None
    trained_length: int | None = None
    rope_scaling: str | None = None
    rope_factor: float | None = None

    def changes(self, config: dict[str, Any]) -> bool:
        """Whether a model with this config.json would be another."""
        stored = config.get("length_scale", "none")
        return bool(self.trained_length or self.rope_scaling) or self.kind not in (None, stored)

    def of(self, sizes: Architecture, name: object) -> Architecture:
        kind, length = self.kind or sizes.length_scale, self.trained_length or sizes.trained_length
        stretches_length = "original_length" in SCALING_KEYS[self.rope_scaling or "none"]
        if kind == "none" and self.trained_length and not (stretches_length or sizes.cutoff):
            raise UserError("--trained-length has no effect without a --length-scale; give one")
        if kind != "none" and length is None:
            raise _unknown_length(name)
        if self.rope_scaling:
            sizes = self._stretched(sizes, name)
        return dataclasses.replace(sizes, length_scale=kind, trained_length=length)

    def _stretched(self, sizes: Architecture, name: object) -> Architecture:
        """It replaces the model's own scaling, but for NTK's, which stock models have as a base."""
        field = "encoding_options" if sizes.encoding in BUILTIN_ENCODINGS else "builtin_options"
        sections = getattr(sizes, field)
        if "rope" not in sections:
            raise _no_rotation(name)
        before = dict(sections["rope"])
        base, old = before.pop("base"), RopeScaling(**before)
        rope: dict[str, Any] = {"base": old.scaled_base(base, sizes.head_size)}
        rope |= {"scaling": self.rope_scaling, "factor": self.rope_factor}
        if "original_length" in SCALING_KEYS[rope["scaling"]]:
            length = self.trained_length or old.original_length or sizes.trained_length
            if length is None:
                raise _unknown_length(name)
            rope["original_length"] = length
        return dataclasses.replace(sizes, **{field: sections | {"rope": rope}})


def rescaled_model(
    folder: str,
    stored: dict[str, Any],
    name: str,
    rescaling: Rescaling,
    known_length: int | None,
    options: dict[str, Any],
) -> Any:
    """`stored` is its config.json. Any class of its own is run, so it must be trusted."""
    custom = {}
    if stored.get("model_type") == DecayConfig.model_type:
        config = DecayConfig.from_dict(stored)
        for key, class_name in config.as_architecture().user_classes.items():
            entry = get_class_from_dynamic_module(f"{ENTRY}.DecayModel", folder).__module__
            custom[key] = getattr(importlib.import_module(f"..user_{key}", entry), class_name)
    else:  # its weights have the names of ours
        config = DecayConfig.from_dict(own_config(checked_architecture(folder), tolerance=0))
        for key in (*TOKEN_IDS, "max_position_embeddings", "_commit_hash"):
            setattr(config, key, stored.get(key, getattr(config, key, None)))
    config.trained_length = config.trained_length or known_length
    sizes = rescaling.of(config.as_architecture(), name)
    config.length_scale, config.trained_length = sizes.length_scale, sizes.trained_length
    config.encoding_options, config.builtin_options = sizes.encoding_options, sizes.builtin_options
    own = custom.get("encoding")
    if own and rescaling.rope_scaling and not _reads_rope(sizes, own):
        raise _no_rotation(name)
    with replaced(modeling_decay, "USER_CLASSES", custom):
        return load_whole(modeling_decay.DecayForCausalLM, folder, name, config=config, **options)


def _reads_rope(sizes: Architecture, custom: type[Encoding]) -> bool:
    """Whether `model.rope` changes any layer's keys. A user's encoding is free to ignore it."""
    plain = dataclasses.replace(
        sizes, builtin_options=sizes.builtin_options | {"rope": {"base": 2.0}}
    )
    q, k = (torch.ones(1, n, 2, sizes.head_size) for n in (sizes.heads, sizes.kv_heads))
    inputs = (torch.ones(1, 2, sizes.width), q, k, torch.tensor([[0, 1000]]))
    return not all(
        torch.equal(*(x.build_encoding(n, custom)(*inputs).k for x in (sizes, plain)))
        for n in range(sizes.layers)
    )


def _unknown_length(name: object) -> UserError:
    return UserError(
        f"{name} does not say how long its training sequences were; give that as --trained-length"
    )


def _no_rotation(name: object) -> UserError:
    return UserError(f"--rope-scaling has no RoPE to stretch in {name}; leave it out")

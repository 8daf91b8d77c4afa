"""Load a model with another length scale or RoPE scaling, whatever wrote it."""

import dataclasses
import importlib
from typing import Any

import torch
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from pretrain.model.architecture import Architecture
from pretrain.model.encoding import Encoding
from pretrain.patching import replaced

from .exporting.bundle import ENTRY
from .exporting.config import own_config
from .importing.import_model import checked_architecture
from .modeling import modeling_decay
from .modeling.configuration_decay import DecayConfig
from .origin import TOKEN_IDS
from .rescaling import Rescaling, no_rotation
from .strict_loading import load_whole


def rescaled_model(
    folder: str,
    stored: dict[str, Any],
    name: str,
    rescaling: Rescaling,
    known_length: int | None,
    options: dict[str, Any],
) -> Any:
    """Load `folder`, whose config.json is `stored`, on our code. Any class of its own is run."""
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
        raise no_rotation(name)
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

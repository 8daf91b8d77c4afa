"""Whether the encoding and local mixing are causal, and the same sharded, cached or exported."""

import dataclasses
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers.utils.logging import disable_progress_bar

from pretrain.config import Config
from pretrain.hf.bundle import imported_sources, write_sources
from pretrain.hf.export_config import own_config
from pretrain.model.architecture import Architecture
from pretrain.model.encoding_rules import BY_HEAD, BY_TOKEN, DiffersError, Rules, compare
from pretrain.model.encoding_trial import try_parts
from pretrain.model.from_config import architecture_from
from pretrain.model.user_code import UserCode, describe_failure, load_user_code

from .finding import Finding

_VOCABULARY = 32
_ALONE = "read no other file, and draw random numbers only from torch, in __init__"


def check(config: Config) -> Iterator[Finding]:
    user, sizes = load_user_code(config.model), architecture_from(config, _VOCABULARY)
    try_parts(config, sizes, user.classes)
    yield from _findings(config, sizes, user, "encoding", "")
    if sizes.local_mixing != "none":
        yield from _findings(config, sizes, user, "local_mixing", "local mixing, ")


def _findings(
    config: Config, sizes: Architecture, user: UserCode, key: str, prefix: str
) -> Iterator[Finding]:
    rules = Rules(sizes, key, user.classes)
    for name, attempt, remedy in (
        ("causality", rules.causality, BY_TOKEN[key]),
        ("context parallelism", rules.ring, BY_TOKEN[key]),
        ("tensor parallelism", rules.heads, BY_HEAD),
        ("caching", rules.cache, f"keep no state, and {BY_TOKEN[key]}"),
        ("export", functools.partial(_export, sizes, key, user), _ALONE),
    ):
        try:
            with torch.no_grad():
                found = Finding("ok", f"{prefix}{name}: {attempt()}")
        except DiffersError as error:
            found = Finding("FAIL", f"{prefix}{name}: {error}", remedy)
        except Exception as error:
            own = config.model.user_classes.get(key)
            cause = describe_failure(error, own[0]) if own else repr(error)
            found = Finding("FAIL", f"{prefix}{name}: {cause.splitlines()[0]}", remedy)
        yield found


def _export(sizes: Architecture, key: str, user: UserCode) -> str:
    """Through the files of an export, with two layers or one turn of the pattern."""
    layers = min(max(2, len(sizes.layer_encodings)), sizes.layers)
    sizes = dataclasses.replace(sizes, layers=layers, mlp_width=8)
    rules = Rules(sizes, key, user.classes)
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        write_sources(folder := Path(name), sizes.user_classes, user.sources)
        with imported_sources(folder) as code:
            model = code.DecayForCausalLM(code.DecayConfig.from_dict(own_config(sizes, 0.0)))
            for layer, part in rules.parts():
                theirs = getattr(model.model.layers[layer].self_attn, key)
                theirs.load_state_dict(dict(part.named_parameters()), strict=False)
            model.save_pretrained(folder / "saved")
            model = code.DecayForCausalLM.from_pretrained(folder / "saved")
            for layer, part in rules.parts():
                found = rules.whole_sequence(getattr(model.model.layers[layer].self_attn, key))
                compare(found, rules.whole_sequence(part), layer, "once it is saved and loaded")
    return "saved and loaded by transformers, it gives what the trainer's does"

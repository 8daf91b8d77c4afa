"""Try an encoding or a local mixing against the rules, as far as an export that loads it."""

import dataclasses
import functools
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from transformers.utils.logging import disable_progress_bar

from data_prep.tokenization.model_files import SINGLE_FILE
from pretrain.config import Config
from pretrain.model.architecture import Architecture
from pretrain.model.encoding_rules import BY_HEAD, BY_TOKEN, DiffersError, Rules, compare
from pretrain.model.from_config import architecture_from
from pretrain.model.user_code import UserCode, describe_failure

from .bundle import imported_sources, write_sources
from .config import own_config

NEEDED_TO_EXPORT = ("causality", "caching", "export")
_VOCABULARY = 32
_ALONE = "read no file, change no buffer, and draw random numbers only from torch, in __init__"


class Outcome(NamedTuple):
    rule: str
    text: str  # what was shown, or what went wrong
    remedy: str = ""  # empty if the rule is kept


def try_rules(
    config: Config, user: UserCode, key: str, only: Collection[str] = ()
) -> Iterator[Outcome]:
    """Test the part that `key` names, `encoding` or `local_mixing`, on all rules or `only` some."""
    sizes = architecture_from(config, _VOCABULARY)
    rules = Rules(sizes, key, user.classes)
    for name, attempt, remedy in (
        ("causality", rules.causality, BY_TOKEN[key]),
        ("context parallelism", rules.ring, BY_TOKEN[key]),
        ("tensor parallelism", rules.heads, BY_HEAD),
        ("caching", rules.cache, f"keep no state, and {BY_TOKEN[key]}"),
        ("export", functools.partial(_export, sizes, key, user), _ALONE),
    ):
        if only and name not in only:
            continue
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                outcome = Outcome(name, attempt())
        except DiffersError as error:
            outcome = Outcome(name, str(error), remedy)
        except Exception as error:
            own = config.model.user_classes.get(key)
            cause = describe_failure(error, own[0]) if own else repr(error)
            outcome = Outcome(name, cause.splitlines()[0], remedy)
        yield outcome


def _export(sizes: Architecture, key: str, user: UserCode) -> str:
    """Check that a part gives the same once exported, in two layers or one turn of the pattern."""
    layers = min(max(2, len(sizes.layer_encodings)), sizes.layers)
    sizes = dataclasses.replace(sizes, layers=layers, mlp_width=8, tie_embeddings=False)
    rules = Rules(sizes, key, user.classes)
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        write_sources(folder := Path(name), sizes.user_classes, user.sources)
        with imported_sources(folder) as code:
            config = code.DecayConfig.from_dict(own_config(sizes, 0.0))
            model = code.DecayForCausalLM(config)
            for layer, part in rules.parts():
                theirs = getattr(model.model.layers[layer].self_attn, key)
                theirs.load_state_dict(dict(part.named_parameters()), strict=False)
            # Not save_pretrained, which may wait for the other ranks.
            weights = {name: x.contiguous() for name, x in model.named_parameters()}
            save_file(weights, folder / SINGLE_FILE, {"format": "pt"})
            config.to_json_file(folder / "config.json")
            model = code.DecayForCausalLM.from_pretrained(folder)
            for layer, part in rules.parts():
                rules.whole_sequence(part.train())  # what training changes in a buffer is lost
                found = rules.whole_sequence(getattr(model.model.layers[layer].self_attn, key))
                expected = rules.whole_sequence(part.eval())
                compare(found, expected, layer, "once it is saved and loaded")
    return "saved and loaded by transformers, it gives what the trainer's does"

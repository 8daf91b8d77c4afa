"""The `Architecture` that a config describes."""

import dataclasses

from pretrain.config import Config
from pretrain.config.model import shortest_pattern

from .architecture import Architecture

_CUTOFF = 4.0  # nats. At 2 retrieval still fades, and 8 gives back most of the pairs saved


def architecture_from(config: Config, vocab_size: int) -> Architecture:
    """Build a new model's architecture. `init_from.continued_from` is for any other model."""
    model = config.model
    values = model.model_dump()
    sections = {name: values[name] for name in model.sections}
    cutoff, protected = values["qdecay"].pop("cutoff"), values["decay"].pop("protected")
    if cutoff is None:
        cutoff = _CUTOFF if config.train.reach_penalty else 0.0
    values.update({key: name for key, (_, name) in model.user_classes.items()})
    if model.encoding_file:
        values.update(builtin_options=sections)
    else:
        values.update(encoding_options=sections, builtin_options={})
    values.update(
        vocab_size=vocab_size,
        seed=config.seed,
        length_scale="none" if model.length_scale == "auto" else model.length_scale,
        cutoff=cutoff if model.takes_cutoff else 0.0,
        protected=protected if model.may_decay else 0,
        layer_encodings=model.pattern if len(model.pattern) > 1 else [],
        layer_windows=shortest_pattern(model.layer_windows) if any(model.layer_windows) else [],
        trained_length=model.trained_length or config.train.seq_len,
    )
    return Architecture(**{x.name: values[x.name] for x in dataclasses.fields(Architecture)})

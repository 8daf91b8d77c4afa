"""Whether the encoding and local mixing are causal, and the same sharded, cached or exported."""

from collections.abc import Iterator

from pretrain.config import Config
from pretrain.hf.exporting.trial import try_rules
from pretrain.model.encoding_trial import try_parts
from pretrain.model.from_config import architecture_from
from pretrain.model.user_code import load_user_code
from pretrain.training.fitting import with_dtype

from .finding import Finding


def check(config: Config) -> Iterator[Finding]:
    user, sizes = load_user_code(config.model), architecture_from(config, 1)
    try_parts(with_dtype(config), sizes, user.classes)
    prefixes = {"encoding": ""}
    if sizes.local_mixing != "none":
        prefixes["local_mixing"] = "local mixing, "
    for key, prefix in prefixes.items():
        for rule, text, remedy in try_rules(config, user, key):
            line = f"{prefix}{rule}: {text}"
            yield Finding("FAIL", line, remedy) if remedy else Finding("ok", line)

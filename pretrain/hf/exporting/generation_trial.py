"""Use an export as its users will: with `AutoTokenizer`, and `generate` with its cache."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

from data_prep.tokenization.tokenizer import id_rules
from pretrain.checkpoint.format import Probe
from pretrain.hf.origin import GENERATION_CONFIG, TOKEN_IDS
from pretrain.hf.streamed_model import StreamedModel, relative_error

_TOKENS = 16
_LENGTHS = ("max_length", "min_length", "min_new_tokens")


class GenerationTrial(NamedTuple):
    folder: Path
    model: StreamedModel
    read: Callable[[str], Tensor]
    probe: Probe
    expected: Tensor  # the model's logits for the probe, without a cache

    def failure(self, limit: float) -> str | None:
        """What went wrong. If an import's generation settings are to blame, they are dropped."""
        tokenizer = AutoTokenizer.from_pretrained(
            self.folder, config=self.model.config, trust_remote_code=False
        )
        written = id_rules((self.folder / "tokenizer.json").read_bytes())
        loaded = id_rules(tokenizer.backend_tokenizer.to_str())
        # A token that only a chat template uses may be added, which changes no text's ids.
        if changed := [x for x in written if x != "added_tokens" and written[x] != loaded[x]]:
            return f"this version of transformers replaces its tokenizer's {changed[0]}"

        path = self.folder / GENERATION_CONFIG
        settings = json.loads(path.read_bytes())
        if not (cause := self._generate(settings, tokenizer, limit)):
            return None
        kept = {key: settings[key] for key in TOKEN_IDS}
        if own_fault := self._generate(kept, tokenizer, limit):
            return own_fault
        for key in sorted(settings.keys() - kept.keys()):
            if not self._generate(kept | {key: settings[key]}, tokenizer, limit):
                kept[key] = settings[key]
        path.write_text(json.dumps(kept, indent=2) + "\n")
        print(
            f"warning: with its source's {GENERATION_CONFIG}, {cause}. The export is without "
            f"{', '.join(key for key in settings if key not in kept)}.",
            file=sys.stderr,
        )
        return None

    def _generate(self, settings: dict[str, Any], tokenizer: Any, limit: float) -> str | None:
        tokens = self.probe.tokens[:_TOKENS]
        if len(tokens) < 2:  # as with --trained-length=1
            return None
        try:
            others = {key: value for key, value in settings.items() if key not in _LENGTHS}
            config = GenerationConfig.from_dict(others | {"max_new_tokens": 2})
            found = self.model.generated_logits(
                self.read, tokens, self.probe.ids, generation_config=config, tokenizer=tokenizer,
                trust_remote_code=False,
            )  # fmt: skip
        except Exception as failure:  # from transformers, or a user's encoding
            return "it cannot generate: " + str(failure).strip().partition("\n")[0].rstrip(".")
        error = relative_error(found[:2], self.expected[len(tokens) - 2 :][: min(len(found), 2)])
        return None if error <= limit else f"in `generate` its logits are off by {error:.1e}"

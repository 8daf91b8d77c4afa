"""Generate with the settings that were asked for, and with none that a model or library adds."""

from contextlib import AbstractContextManager
from typing import Any

from transformers import GenerationConfig

from pretrain.errors import UserError
from pretrain.patching import replaced

from .decoder import Decoder
from .model_parts import unwrapped

SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
_COLDEST = 1e-6  # below this, dividing the logits may overflow, and sampling is greedy anyway


def special_tokens_only(model: Any) -> AbstractContextManager[None]:
    """A context in which the model's generation config holds only its special tokens."""
    model = unwrapped(model)
    tokens = {name: getattr(model.generation_config, name) for name in SPECIAL_TOKENS}
    return replaced(model, "generation_config", GenerationConfig(**tokens))


def with_sampling(settings: dict[str, Any]) -> dict[str, Any]:
    """Make `settings` sample, with no default top-k, or drop a temperature too low to sample at."""
    if (temperature := settings.get("temperature") or 0) >= _COLDEST:
        # transformers would keep only the best 50 tokens.
        return {"top_k": 0} | settings | {"do_sample": True, "temperature": float(temperature)}
    return {name: value for name, value in settings.items() if name != "temperature"}


def check_set_once(decoder: Decoder, settings: dict[str, Any]) -> None:
    for name in decoder.model_fields_set & settings.keys():
        flag = "--" + name.replace("_", "-")
        raise UserError(f"{flag} is also among the decoder's options; give it once")

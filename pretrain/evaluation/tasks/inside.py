"""What a model's attention and gates do on one prompt."""

import bisect
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from pretrain.decoding.attention_rows import visit_attention
from pretrain.decoding.prompts import pieces
from pretrain.model.counters import LANDMARK_EXPOSURE

from .pairs import Call, watching_calls

_ROWS = 32  # queries looked at, evenly spaced and ending with the last; a map has as many columns
_SHOWN = 150  # tokens on each side of the needle, and twice as many at the end


def look_inside(
    model: Any, tokenizer: Any, tokens: list[int], needle: str, pictures: bool
) -> dict[str, Any]:
    """Measure attention and the gates by layer and head. `pictures` adds maps and tokens' gates."""
    count, found = len(tokens), defaultdict[str, list[Any]](list)
    rows = torch.linspace(0, count - 1, min(_ROWS, count) + 1)[1:].round().long().unique()
    place, by_token = _find(tokenizer, tokens, needle), defaultdict[str, list[Tensor]](list)

    def weights(layer: Tensor) -> None:
        found["entropy"].append(torch.special.entr(layer).sum(-1).mean(1).tolist())
        if place:
            found["needle_mass"].append(layer[:, -1, place.start : place.stop].sum(-1).tolist())
        if pictures:
            columns = layer.mean(0).tensor_split(len(rows), dim=1)
            found["maps"].append(_rounded(torch.stack([x.sum(1) for x in columns], 1)))

    def gates(call: Call) -> None:
        if call.stats is None:  # the layer has no decay
            return
        rate, exposure, clock = (call.arguments[x] for x in ("rate", "exposure", "clock"))
        if (gate := call.encoding.query_gate(rate)) is not None:
            found["gate"].append(gate[0].mean(1).tolist())
            found["off"].append((rate[0] == 0).float().mean(1).tolist())
            by_token["gate"].append(gate[0].mean(0))
            by_token["off"].append((rate[0] == 0).float().mean(0))
        if exposure is not None:
            found["landmarks"].append((exposure[0] < LANDMARK_EXPOSURE).float().mean(1).tolist())
            by_token["landmark"].append(1 - exposure[0].mean(0))
        clock = torch.ones_like(rate).double().cumsum(-1) if clock is None else clock
        reach = torch.arange(1, count + 1, device=rate.device) - torch.searchsorted(
            clock, clock - call.stats.reach
        )
        reach = reach.clamp(max=call.arguments.get("window") or count)
        found["reach"].append(reach[0].float().median(1).values.tolist())
        found["pairs"].append((call.computed[0] / call.causal[0]).tolist())
        by_token["reach"].append(reach[0].float().median(0).values)

    with watching_calls(model, gates):
        visit_attention(model, tokens, rows, weights)
    result: dict[str, Any] = {"score": torch.tensor(found["entropy"]).mean().item(), **found}
    if pictures and by_token:
        around = range(max(0, place.start - _SHOWN), place.stop + _SHOWN) if place else range(0)
        shown = sorted({*around, *range(max(0, count - 2 * _SHOWN), count)} & set(range(count)))
        means = {
            name: torch.stack([x[shown].cpu() for x in layers]).mean(0)
            for name, layers in by_token.items()
        }
        result["tokens"] = {name: _rounded(values) for name, values in means.items()}
        result["tokens"] |= {"place": shown, "text": pieces(tokenizer, [tokens[n] for n in shown])}
    return result


def _find(tokenizer: Any, tokens: list[int], needle: str) -> range:
    """The positions of the tokens that hold the needle, if any do."""

    def ends_by(stop: int, start: int = 0) -> bool:
        text = tokenizer.decode(tokens[start:stop], clean_up_tokenization_spaces=False)
        return sought in re.sub(r"\s", "", text)

    sought = re.sub(r"\s", "", needle)
    if not sought or not ends_by(len(tokens)):
        return range(0)
    stop = bisect.bisect(range(len(tokens) + 1), False, key=ends_by)
    return range(bisect.bisect(range(stop), False, key=lambda x: not ends_by(stop, x)) - 1, stop)


def _rounded(values: Tensor) -> list[Any]:
    return values.double().round(decimals=4).tolist()

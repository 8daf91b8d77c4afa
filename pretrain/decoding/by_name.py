"""Decoders as a command line names them: `pcd`, or `pcd:beta=1.5,gamma=20`."""

from pydantic import ValidationError

from pretrain.config.section import Invalid
from pretrain.errors import UserError

from .beam import Beam
from .decoder import Decoder
from .dola import DoLaHigh, DoLaLow
from .ms_poe import MsPoE
from .pcd import PCD
from .rephrase import Rephrase
from .rerank import Rerank

DECODERS: dict[str, type[Decoder]] = {
    "greedy": Decoder,
    "pcd": PCD,
    "beam": Beam,
    "dola-low": DoLaLow,
    "dola-high": DoLaHigh,
    "ms-poe": MsPoE,
    "rerank": Rerank,
    "rephrase": Rephrase,
}


def decoder_named(text: str) -> Decoder:
    """Build the decoder that `text` names, as NAME or NAME:KEY=VALUE,..."""
    name, _, listed = text.partition(":")
    if name not in DECODERS:
        raise UserError(f"there is no decoder {name!r}; choose from {', '.join(DECODERS)}")
    kind, values = DECODERS[name], dict[str, str]()
    for item in filter(None, listed.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals or key in values:
            raise UserError(f"--decoder {text}: give {key} once, as {key}=VALUE")
        values[key] = value
    for key in values:
        if key not in kind.model_fields:
            known = ", ".join(kind.model_fields) or "none"
            raise UserError(f"--decoder {text}: {name} has no option {key!r}; it has {known}")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise UserError(f"--decoder {text}: {Invalid.of(error)}") from None

"""Check an export on disk against the logits that the trainer stored in its checkpoint."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from pretrain.checkpoint.format import Checkpoint, Probe
from pretrain.errors import UserError
from pretrain.hf.streamed_model import StreamedModel, relative_error, shape_mismatch
from pretrain.hf.weight_files import WeightFiles
from pretrain.model.architecture import Architecture

from .bundle import imported_sources
from .generation_trial import GenerationTrial

FLOAT32_LIMIT = 1e-4
# The trainer rounds in more places than `StreamedModel` can, and its weights too.
_ROUNDING_MARGIN = 5


class Comparison(NamedTuple):
    """An export's error and its limit, each the RMS of a difference in logits over their RMS."""

    error: float
    limit: float


@contextmanager
def exported_model(folder: Path, config: dict[str, Any]) -> Iterator[StreamedModel]:
    """The export's model without its weights. It runs the code in `folder`, if that has any."""
    with imported_sources(folder) if "auto_map" in config else nullcontext(transformers) as code:
        model_class = getattr(code, config["architectures"][0])
        yield StreamedModel(model_class, model_class.config_class.from_dict(config))


def compare_with_trainer(
    folder: Path,
    model: StreamedModel,
    checkpoint: Checkpoint,
    lossless: bool,
    read: Callable[[str], Tensor] | None = None,
    generate: bool = True,
) -> Comparison:
    """Compare an export's logits with the trainer's, and raise `UserError` past the limit.

    `lossless` tells that the export's dtype has rounded no weight. `read` gives weights to run in
    place of the folder's. `generate` also tries its tokenizer, its cache and its generation config.
    """
    probe, weights = checkpoint.probe(), WeightFiles.in_folder(folder)
    config = json.loads((folder / "config.json").read_bytes())
    probe = _unscaled_part(probe, checkpoint.architecture, config)
    dtypes = (checkpoint.settings["train"]["dtype"], "float32" if lossless else config["dtype"])
    coarsest = max((getattr(torch, x) for x in dtypes), key=lambda dtype: torch.finfo(dtype).eps)
    stored = {name: x.shape for name, x in weights.tensors.items()}
    if mismatch := shape_mismatch(stored, model.shapes()):
        raise _differs(checkpoint, mismatch)
    exact, rounded = model.logits(
        read or weights.read, probe.tokens, probe.ids, (torch.float32, coarsest)
    )

    # How far rounding moves the logits depends on the model, so it is measured on this one.
    noise = relative_error(rounded, exact)
    if not noise < 1:
        raise UserError(
            f"{checkpoint.path} gives no usable logits in {config['dtype']}, so nothing was "
            "written; give `pretrain export` a wider --dtype, or an earlier --step"
        )
    pruning = 10 * checkpoint.settings["attention"]["tolerance"]  # a stock model prunes nothing
    limit = max(FLOAT32_LIMIT, pruning, _ROUNDING_MARGIN * noise)
    error = relative_error(exact, probe.logits)
    if not error <= limit:
        cause = f"its logits are off by {error:.1e}, over the limit {limit:.1e}"
        raise _differs(checkpoint, cause)
    if generate:
        trial = GenerationTrial(folder, model, read or weights.read, probe, exact)
        if failure := trial.failure(limit):
            raise _differs(checkpoint, failure)
    return Comparison(error, limit)


def _unscaled_part(probe: Probe, sizes: Architecture, config: dict[str, Any]) -> Probe:
    """Cut the probe to the tokens on which the export and its checkpoint must agree.

    With another length scale or T, an export matches its checkpoint only within T.
    """
    theirs = (sizes.length_scale, sizes.trained_length)
    ours = (config.get("length_scale", "none"), config["trained_length"])
    acting = [length for kind, length in (theirs, ours) if kind != "none" or sizes.cutoff]
    lengths = acting if ours != theirs else []
    end = min(filter(None, lengths), default=None)
    return Probe(probe.tokens[:end], probe.ids, probe.logits[:end])


def _differs(checkpoint: Checkpoint, cause: str) -> UserError:
    """The error for an export that differs from its checkpoint.

    `generate` and `eval` export too, so the advice names the command that has the flag.
    """
    advice = (
        "Your own classes may break a rule of docs/architecture.md, which `pretrain doctor` names"
        if checkpoint.user_sources()
        else "If the checkpoint is as the trainer left it, please report this"
    )
    return UserError(
        f"the export of {checkpoint.path} differs from the trainer's model ({cause}), so nothing "
        f"was written. {advice}; `pretrain export --skip-check` writes it as it is"
    )

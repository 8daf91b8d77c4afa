"""Open a Hugging Face model, or a run, for decoding and evaluation."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, PretrainedConfig

from pretrain.checkpoint.finding import checkpoint_path, find_checkpoint
from pretrain.checkpoint.format import MANIFEST, Checkpoint
from pretrain.config.encoding_parts import BUILTIN_ENCODINGS
from pretrain.errors import UserError
from pretrain.runs.backlog import EXPORT_CACHE

from .configuration_decay import DecayConfig
from .export import export
from .modeling_decay import DecayForCausalLM
from .rescaling import Rescaling, rescaled_model

_ADVICE = "give a run, an export or a Hugging Face name"


def load_model(
    source: str,
    trust_remote_code: bool = False,
    step: int | None = None,
    dtype: str | None = None,
    rescaling: Rescaling | None = None,
) -> tuple[Any, Any]:
    """Return the model and its tokenizer. A run, a checkpoint or an import is exported first.

    Built-in encodings run on the installed code. A model's own code runs only if it is trusted.
    """
    with as_hugging_face(source, trust_remote_code, step) as (folder, trained_length):
        try:
            stored, _ = PretrainedConfig.get_config_dict(folder)
            is_ours = stored.get("model_type") == DecayConfig.model_type
            is_builtin = is_ours and stored.get("encoding") in BUILTIN_ENCODINGS
            if is_ours and not (is_builtin or trust_remote_code):
                raise _untrusted(source)
            options = {"dtype": dtype or "auto", "use_safetensors": True}
            trust = {"trust_remote_code": trust_remote_code}
            if rescaling and rescaling.changes(stored):
                model = rescaled_model(folder, stored, source, rescaling, trained_length, options)
            elif is_builtin:
                model = DecayForCausalLM.from_pretrained(folder, **options)
            else:
                model = AutoModelForCausalLM.from_pretrained(folder, **options, **trust)
            # A stock model's type chooses its tokenizer's class, even if it now runs on our code.
            config = {"config": model.config} if is_ours else {}
            tokenizer = AutoTokenizer.from_pretrained(folder, **config, **trust)
        except (OSError, ValueError, SafetensorError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"cannot load {source} ({cause}); {_ADVICE}") from None
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer


@contextmanager
def as_hugging_face(
    source: str, trust_remote_code: bool = False, step: int | None = None
) -> Iterator[tuple[str, int | None]]:
    """Yield what `from_pretrained` takes, and a checkpoint's trained length, if it has one.

    A step of a run is exported once, and kept in the run's folder. Where there is no run, or it is
    read-only, the export lasts only for the block.
    """
    path = Path(os.path.expanduser(source))
    is_folder = os.path.isdir(path)  # noqa: PTH112  # never raises
    if not is_folder and (source.startswith((".", "/", "~")) or os.path.lexists(path)):
        raise UserError(f"{source} is not a folder; {_ADVICE}")
    checkpoint = find_checkpoint(path, step, verify=False) if is_folder else None
    if checkpoint is None:
        if step is not None:
            raise UserError(f"{source} has no checkpoints, so it has no step {step}; give a run")
        yield (str(path) if is_folder else source), None
        return
    if not _is_cached(checkpoint):  # only now is it worth reading every weight to find a sound one
        checkpoint = find_checkpoint(path, step) or checkpoint
    if checkpoint.encoding_source() and not trust_remote_code:
        raise _untrusted(source)

    if cached := _cache_folder(checkpoint):
        try:
            if not cached.exists():
                export(checkpoint.path, cached, trust_remote_code=trust_remote_code)
        except UserError:
            if not cached.exists():  # otherwise another process was quicker
                raise
        yield str(cached), checkpoint.architecture.trained_length
    else:
        with tempfile.TemporaryDirectory() as scratch:
            export(checkpoint.path, Path(scratch, "model"), trust_remote_code=trust_remote_code)
            yield f"{scratch}/model", checkpoint.architecture.trained_length


def _cache_folder(checkpoint: Checkpoint) -> Path | None:
    """Named after the manifest too, since a run may write one step twice."""
    path = checkpoint.path.resolve()
    run = path.parent.parent
    if path != checkpoint_path(run, checkpoint.step):
        return None
    digest = hashlib.sha256((path / MANIFEST).read_bytes()).hexdigest()[:12]
    folder = run / EXPORT_CACHE / f"{path.name}-{digest}"
    nearest = folder.parent if folder.parent.exists() else run
    return folder if folder.exists() or os.access(nearest, os.W_OK) else None


def _is_cached(checkpoint: Checkpoint) -> bool:
    folder = _cache_folder(checkpoint)
    return folder is not None and folder.exists()


def _untrusted(name: str) -> UserError:
    return UserError(f"{name} has an encoding of its own; to run it, add --trust-remote-code")

"""The model under evaluation: which one it is, and the run that it may come from."""

import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.utils import cached_file

from data_prep.tokenization.tokenizer import SPLIT_IN_PLAIN_TEXT
from pretrain.checkpoint.finding import find_checkpoint
from pretrain.checkpoint.manifest import MANIFEST
from pretrain.config import Config
from pretrain.config.evaluation import EvaluationConfig
from pretrain.decoding.model_parts import describe, parts_named
from pretrain.errors import UserError
from pretrain.hf.loading import load_model
from pretrain.hf.rescaling import Rescaling
from pretrain.runs.folder import IDENTITY, read_record
from pretrain.runs.rewinding import is_set_aside


class EvaluatedModel(NamedTuple):
    model: Any
    tokenizer: Any
    name: str
    version: str
    run_dir: Path | None = None
    step: int | None = None
    train_length: int | None = None
    data: tuple[str, ...] = ()  # the run's prepared sources
    starts: int = 0  # of the run, before the model was loaded
    snapshot: Path | None = None  # of a Hub model, in the cache; its name is the commit
    run_key: str | None = None
    train_steps: int | None = None  # at which the run is finished

    @property
    def is_set_aside(self) -> bool:
        """Whether a rewind has abandoned this step since the model was loaded."""
        run_dir, step = self.run_dir, self.step or 0
        return bool(self.starts and run_dir and is_set_aside(run_dir, step, self.starts))


def load_evaluated_model(
    source: str, step: int | None, trust: bool, settings: EvaluationConfig
) -> EvaluatedModel:
    path = Path(os.path.expanduser(source))
    is_folder = os.path.isdir(path)  # noqa: PTH112  # never raises
    checkpoint = find_checkpoint(path, step) if is_folder else None
    key, starts = _run_state(checkpoint.path.resolve().parents[1]) if checkpoint else (None, 0)
    dtype = settings.dtype or (None if torch.cuda.is_available() else "float32")
    is_auto = checkpoint and checkpoint.settings["model"].get("length_scale") == "auto"
    scale = settings.length_scale or ("reach" if is_auto else None)  # as other encodings have it
    rescaling = Rescaling(
        scale, settings.trained_length, settings.rope_scaling, settings.rope_factor
    )
    place = str(checkpoint.path) if checkpoint else source
    model, tokenizer = load_model(place, trust, step, dtype, rescaling, settings.device_map)
    model.trims_last_layer = True  # only our models read this; it halves a two-layer one's work
    if tokenizer.init_kwargs.get(SPLIT_IN_PLAIN_TEXT) and not tokenizer.chat_template:
        tokenizer.split_special_tokens = True  # as `prepare` reads a text that spells out EOS
    if settings.gate_floor is not None:
        if not (gates := parts_named("QDecay", model)):
            raise UserError(f"--gate-floor is for QDecay, and this is {describe(model)}")
        for gate in gates:
            gate.floor = max(gate.floor, settings.gate_floor)

    if not is_folder:  # loading has pointed the cache's `main` at the commit that it took
        snapshot = Path(str(cached_file(source, "config.json", local_files_only=True))).parent
        version = _hash(ascii((source, snapshot.name)).encode())
        return EvaluatedModel(model, tokenizer, source, version, snapshot=snapshot)
    if checkpoint is None:
        kinds = (".safetensors", ".json", ".py", ".jinja", ".txt", ".model")
        files = sorted(x for x in path.glob("*") if x.suffix in kinds)
        listing = [(x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in files]
        version = _hash(ascii(listing).encode())
        return EvaluatedModel(model, tokenizer, path.resolve().name, version)
    config = Config.model_validate(checkpoint.settings)
    run_dir = checkpoint.path.resolve().parents[1]
    sources = config.data.named_sources().values()
    in_run = (run_dir / IDENTITY).exists()
    return EvaluatedModel(
        model, tokenizer, run_dir.name if in_run else checkpoint.path.name,
        _hash((checkpoint.path / MANIFEST).read_bytes()), run_dir if in_run else None,
        checkpoint.step, config.train.seq_len,
        tuple(str(x.path) for x in sources if x.is_prepared), starts,
        run_key=key, train_steps=config.train.steps if in_run else None,
    )  # fmt: skip


def _run_state(run_dir: Path) -> tuple[str | None, int]:
    """The run's key, and how often it has started."""
    try:
        record = read_record(run_dir)
    except UserError:  # it is in no run, or in one that nothing can rewind
        return None, 0
    return record.key, len(record.starts)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

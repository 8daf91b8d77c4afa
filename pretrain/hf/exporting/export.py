"""Write a checkpoint as a Hugging Face folder, in one process, whatever layout trained it."""

import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from data_prep.shards.manifest import SOURCE_SETTINGS
from pretrain.checkpoint.format import Checkpoint
from pretrain.checkpoint.manifest import TOKENIZER, USER_FILES
from pretrain.checkpoint.paths import checkpoint_path
from pretrain.checkpoint.writing import copy_tokenizer
from pretrain.decoding.memory import release_freed_memory
from pretrain.errors import UserError
from pretrain.hf.new_folder import check_vacant, new_folder
from pretrain.hf.origin import GENERATION_CONFIG, ORIGIN, Origin
from pretrain.hf.rescaling import Rescaling
from pretrain.hf.weight_files import write_weights
from pretrain.model.architecture import Architecture

from .averaging import check_mean, find_steps, read_mean
from .bundle import write_sources
from .comparison import Comparison, compare_with_trainer, exported_model
from .config import own_config, stock_config
from .model_card import model_card
from .tokenizer import generation_config, has_qwen_tokenizer, token_ids, tokenizer_config

SHARD_SIZE = 2 * 10**9


class Exported(NamedTuple):
    step: int  # of an average, the newest
    config: dict[str, Any]
    comparison: Comparison | None


def export(
    source: Path,
    out: Path,
    *,
    step: int | Sequence[int] | None = None,
    dtype: str | None = None,
    shard_size: int = SHARD_SIZE,
    context: int | None = None,
    check: bool = True,
    trust_remote_code: bool = False,
    rescaling: Rescaling | None = None,
    finish: Callable[[Path], None] = lambda _: None,
) -> Exported:
    """Write a Hugging Face folder from a checkpoint, an import, or a run's `step` or newest.

    The weights of several steps are averaged, and all else is the newest one's. `finish` may add
    to the folder before it appears.
    """
    check_vacant(out)
    rescaling = rescaling or Rescaling()
    checkpoints = find_steps(source, [step] if isinstance(step, int) else step or [], rescaling)
    checkpoint = checkpoints[-1]
    user_sources = checkpoint.user_sources()
    if check and user_sources and not (trust_remote_code or _was_trained_here(checkpoint)):
        raise UserError(
            f"{checkpoint.path} was trained elsewhere with code of its own, and checking the "
            f"export would run it; read {' and '.join(USER_FILES[key] for key in user_sources)}, "
            "then add --trust-remote-code"
        )
    origin = Origin.load(checkpoint.path / TOKENIZER)
    # An import has no training dtype, and loses nothing in its source's.
    untrained = origin.dtype if checkpoint.step == 0 else None
    dtype = dtype or untrained or checkpoint.settings["train"]["dtype"]
    generation = generation_config(checkpoint)
    sizes = rescaling.of(checkpoint.architecture, checkpoint.path)
    others = token_ids(generation, sizes.vocab_size) | origin.config
    config = others | _config(checkpoint, sizes, origin) | {"dtype": dtype}
    tokenizer = tokenizer_config(checkpoint, context, _grown_context(checkpoint, config, origin))
    if context is not None:
        config["max_position_embeddings"] = context

    with new_folder(out) as folder:
        copy_tokenizer(checkpoint.path / TOKENIZER, folder)
        for name in (ORIGIN, SOURCE_SETTINGS):
            (folder / name).unlink(missing_ok=True)
        _write_json(folder / "tokenizer_config.json", tokenizer)
        _write_json(folder / "config.json", config)
        _write_json(folder / GENERATION_CONFIG, generation)
        _write_weights(checkpoints, folder, config, shard_size)
        if "auto_map" in config:
            write_sources(folder, checkpoint.architecture.user_classes, user_sources)
        comparison = _check(folder, checkpoints, config, dtype == untrained) if check else None
        card = model_card(checkpoints, config, origin, comparison)
        (folder / "README.md").write_text(card, encoding="utf-8")
        finish(folder)
    return Exported(checkpoint.step, config, comparison)


def _check(
    folder: Path, checkpoints: list[Checkpoint], config: dict[str, Any], lossless: bool
) -> Comparison:
    """Compare the export with its checkpoints, and return the worst comparison.

    An average has no stored logits: its code is held to each step, and its weights to theirs.
    """
    stored = json.loads((folder / "config.json").read_bytes())
    with exported_model(folder, stored) as model:  # once: imported code is never freed
        compare = partial(compare_with_trainer, folder, model)
        if len(checkpoints) == 1:
            return compare(checkpoints[0], lossless)
        comparisons = []
        for checkpoint in checkpoints:
            read = partial(_read, [checkpoint], config)
            comparisons.append(compare(checkpoint, lossless, read, checkpoint is checkpoints[-1]))
            release_freed_memory()
    check_mean(folder, checkpoints)
    return max(comparisons, key=lambda x: x.error / x.limit)


def _was_trained_here(checkpoint: Checkpoint) -> bool:
    trained_at = checkpoint_path(Path(checkpoint.settings["run_dir"]), checkpoint.step)
    in_place = trained_at.resolve() == checkpoint.path.resolve()
    return in_place and checkpoint.path.stat().st_uid == os.getuid()


def _config(checkpoint: Checkpoint, sizes: Architecture, origin: Origin) -> dict[str, Any]:
    settings = checkpoint.settings
    lengths = [phase.seq_len for phase in checkpoint.phases] or [settings["train"]["seq_len"]]
    longest = max(*lengths, checkpoint.first_seq_len or 0)
    # transformers 5 gives every Qwen2 model Qwen's pre-tokenizer, whatever its files say.
    if origin.model_type == "qwen2" and not has_qwen_tokenizer(checkpoint):
        origin = origin.model_copy(update={"model_type": "llama"})
    stock = None if checkpoint.user_sources() else stock_config(sizes, longest, origin)
    return stock or own_config(sizes, settings["attention"]["tolerance"])


def _grown_context(checkpoint: Checkpoint, config: dict[str, Any], origin: Origin) -> int:
    """The longest context that training, or a RoPE scaling that it added, has given the model."""
    stated = 0 if "auto_map" in config else config["max_position_embeddings"]
    trained = [checkpoint.architecture.trained_length or 0, *(x.seq_len for x in checkpoint.phases)]
    return max(*trained, stated if stated > origin.context else 0)


def _write_weights(
    checkpoints: list[Checkpoint], folder: Path, config: dict[str, Any], size: int
) -> None:
    newest = checkpoints[-1]
    shapes = {name: newest.shape(name) for name in sorted(newest.names())} | _zeros(newest, config)
    read = partial(_read, checkpoints, config)
    write_weights(folder, shapes, read, getattr(torch, config["dtype"]), size)


def _read(checkpoints: list[Checkpoint], config: dict[str, Any], name: str) -> Tensor:
    shape = _zeros(checkpoints[-1], config).get(name)
    return torch.zeros(shape) if shape else read_mean(checkpoints, name)


def _zeros(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The shapes of the zero biases that a stock model needs, by name.

    Llama and Qwen3 have one switch for the biases of all four projections.
    """
    sizes = checkpoint.architecture
    layers = range(sizes.layers) if config.get("attention_bias") else ()
    return {f"model.layers.{layer}.self_attn.o_proj.bias": (sizes.width,) for layer in layers}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")

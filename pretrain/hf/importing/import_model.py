"""Turn a Hugging Face model into a checkpoint at step 0, which `init_from` and `export` take."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import torch

from pretrain.checkpoint.format import Probe
from pretrain.checkpoint.writing import write_import
from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.hf.exporting.comparison import FLOAT32_LIMIT
from pretrain.hf.exporting.config import own_config
from pretrain.hf.modeling.configuration_decay import DecayConfig
from pretrain.hf.modeling.modeling_decay import DecayForCausalLM
from pretrain.hf.new_folder import check_vacant, new_folder
from pretrain.hf.origin import Origin
from pretrain.hf.streamed_model import (
    EMBEDDING,
    HEAD,
    StreamedModel,
    relative_error,
    shape_mismatch,
)
from pretrain.hf.weight_files import WeightFiles
from pretrain.model.architecture import Architecture
from pretrain.model.from_config import architecture_from
from pretrain.model.weights import is_gate

from .config import UnsupportedError, model_section, other_settings, read_config
from .source_model import SourceModel
from .tokenizer import import_tokenizer

_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_PROBE_TOKENS, _PROBE_IDS = 128, 256


def import_model(name: str, out: Path, copy_of: str | None = None) -> Architecture:
    """Convert a Hugging Face model into a checkpoint at `out`, and return its architecture.

    `name` is a Hugging Face name, or a folder that may be a `copy_of` one. No code is run.
    """
    check_vacant(out)
    source = SourceModel(name)
    try:
        return _import(source, out, source.hub_name or copy_of)
    except UnsupportedError as error:
        raise UserError(f"cannot import {source.name}: {error}") from None


def checked_architecture(name: str) -> Architecture:
    """What `import_model` would make of it, with the same checks. Nothing is written."""
    source = SourceModel(name)
    try:
        model_class, config = read_config(source.config())
        sizes = _architecture(_settings(config), config.vocab_size)
        _compare(source.weights(), _streamed(model_class, config), sizes, config.vocab_size)
    except UnsupportedError as error:
        raise UserError(f"--length-scale needs a model that can be imported: {error}") from None
    return sizes


def _import(source: SourceModel, out: Path, hub_name: str | None) -> Architecture:
    model_class, config = read_config(source.config())
    kept, generation = other_settings(source.config())
    settings = _settings(config)
    sizes = _architecture(settings, config.vocab_size)
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = import_tokenizer(source, config, generation, Path(scratch))
        weights = source.weights()
        theirs = _streamed(model_class, config)
        names, probe = _compare(weights, theirs, sizes, tokenizer.vocab_size)
        dtypes = {_DTYPES[weights.tensors[name].dtype] for name in names if not is_gate(name)}
        Origin(
            hub_name=hub_name,
            model_type=config.model_type,
            context=0 if isinstance(config, DecayConfig) else config.max_position_embeddings,
            dtype=dtypes.pop() if len(dtypes) == 1 else "float32",
            config=kept,
        ).save(tokenizer.folder)
        with new_folder(out) as folder:
            write_import(
                folder,
                architecture=sizes,
                settings=settings.record() | {"run_dir": "."},
                bos_id=tokenizer.bos_id,
                eos_id=tokenizer.eos_id,
                tokenizer_dir=tokenizer.folder,
                weights=((name, weights.read(name)) for name in names),
                probe=probe,
            )
    return sizes


def _settings(config: Any) -> Config:
    model = model_section(config)
    length = {"seq_len": model.trained_length} if model.trained_length else {}
    settings = Config.model_validate({"model": model, "train": length | {"dtype": "float32"}})
    if isinstance(config, DecayConfig):
        settings.attention.tolerance = config.attention_tolerance
    elif not length:
        settings.train.seq_len = max(2, config.max_position_embeddings)
    return settings


def _architecture(settings: Config, vocab_size: int) -> Architecture:
    """The imported model's architecture, with a trained length only if one is stated.

    max_position_embeddings is often far from the trained length, so it does not stand in.
    """
    sizes = architecture_from(settings, vocab_size)
    return dataclasses.replace(sizes, trained_length=settings.model.trained_length)


def _compare(
    weights: WeightFiles, theirs: StreamedModel, sizes: Architecture, vocab_size: int
) -> tuple[list[str], Probe]:
    """Check that our model of `sizes` is the source. Return its tensors' names, and the probe."""
    ours = _streamed(DecayForCausalLM, DecayConfig.from_dict(own_config(sizes, tolerance=0)))
    _use_standard_names(weights, theirs.config.tie_word_embeddings)
    _check_tensors(weights, theirs, ours)
    return list(ours.shapes()), _probe(weights, theirs, ours, vocab_size)


def _streamed(model_class: Any, config: Any) -> StreamedModel:
    try:
        return StreamedModel(model_class, config)
    except Exception as error:  # transformers raises whatever the odd value leads to
        raise UnsupportedError(f"its config.json describes no model ({error})") from None


def _use_standard_names(weights: WeightFiles, tied: bool) -> None:
    """Rename a tied model's tensors that were saved under other names, as transformers allows."""
    if tied and EMBEDDING.removeprefix("model.") in weights.tensors:  # saved without its head
        weights.tensors = {f"model.{name}": x for name, x in weights.tensors.items()}
    if tied and HEAD in weights.tensors and EMBEDDING not in weights.tensors:  # by `save_model`
        weights.tensors[EMBEDDING] = weights.tensors.pop(HEAD)


def _check_tensors(weights: WeightFiles, theirs: StreamedModel, ours: StreamedModel) -> None:
    """Refuse a model with a tensor that we would drop, unless it has no effect."""
    # Older files hold the rotary frequencies, which transformers ignores as well.
    stored = {k: v for k, v in weights.tensors.items() if not k.endswith("rotary_emb.inv_freq")}
    for name, tensor in stored.items():
        if tensor.dtype not in _DTYPES:
            raise UnsupportedError(f"{name} is {tensor.dtype}; save it in float32 or 16 bits")
    copied_head = theirs.config.tie_word_embeddings and stored.pop(HEAD, None)
    if mismatch := shape_mismatch({k: v.shape for k, v in stored.items()}, theirs.shapes()):
        raise UnsupportedError(f"its weights do not fit its config.json: {mismatch}")
    if copied_head and not weights.read(HEAD).equal(weights.read(EMBEDDING)):
        raise UnsupportedError(
            f"it has tie_word_embeddings and also a {HEAD} of its own; in a copy, set the key to "
            "false or remove the tensor"
        )
    for name in sorted(stored.keys() - ours.shapes().keys()):
        if weights.read(name).any():
            raise UnsupportedError(
                f"{name} is not zero, and our layers have biases only on q, k and v "
                "(see its attention_bias and mlp_bias)"
            )


def _probe(
    weights: WeightFiles, theirs: StreamedModel, ours: StreamedModel, vocab_size: int
) -> Probe:
    """Compute the source's logits, and check ours against them: an unknown key may change them."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(vocab_size, (_PROBE_TOKENS,), generator=generator)
    ids = torch.randperm(vocab_size, generator=generator)[:_PROBE_IDS]
    (expected,), (found,) = (model.logits(weights.read, tokens, ids) for model in (theirs, ours))
    if not expected.isfinite().all():
        raise UnsupportedError("its logits are not finite; fetch the model again")
    if not (error := relative_error(found, expected)) <= FLOAT32_LIMIT:
        raise UnsupportedError(
            f"our logits differ from its own by {error:.1e}, so its config.json must hold a "
            "setting that we do not know; please report this"
        )
    return Probe(tokens, ids, expected)

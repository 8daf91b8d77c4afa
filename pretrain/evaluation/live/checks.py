"""Refuse before training what would make every evaluation of `evaluation.every` fail."""

import importlib.util
import os

import torch

from data_prep.sources.inputs import find_files
from data_prep.sources.remote import is_url
from pretrain.config import Config
from pretrain.config.model import SCALING_KEYS
from pretrain.config.task_names import HARNESS, task_source
from pretrain.errors import UserError

from .step_jobs import ARCHIVE_VARIABLE


def check_evaluation(config: Config, tokenizer: dict[str, bytes], runs_here: bool) -> None:
    """Refuse settings of `evaluation.every` that could never work.

    `tokenizer` is its files, by name. `runs_here` is false on a login node.
    """
    settings = config.evaluation
    if not settings.every:
        return
    if runs_here and settings.gpu is not None and settings.gpu >= torch.cuda.device_count():
        raise UserError(
            f"evaluation.gpu: there is no GPU {settings.gpu} among the "
            f"{torch.cuda.device_count()} here; count from 0, or leave it out for the CPU"
        )
    check_suits_model(config)
    if settings.chat and not any(
        "chat_template" in name or b'"chat_template"' in text for name, text in tokenizer.items()
    ):
        raise UserError("evaluation.chat: the tokenizer has no chat template; remove the key")
    if ARCHIVE_VARIABLE in os.environ:  # `submit` has checked the rest, from its own folder
        return
    if any(x.startswith(HARNESS) for x in settings.tasks) and not importlib.util.find_spec(
        "lm_eval"
    ):
        raise UserError("evaluation.tasks needs lm-eval; pip install 'decay-pretrain[lm-eval]'")
    for text in settings.decoder_grid():
        from pretrain.decoding import decoder_named  # imports transformers

        decoder_named(text)
    for name in settings.files().values():
        if not is_url(name):
            find_files([os.path.expanduser(name)])
    for task in settings.own_tasks().values():
        task_source(task.path)


def check_suits_model(config: Config) -> None:
    settings, model = config.evaluation, config.model
    if settings.gate_floor is not None and not (model.encoding_file or "qdecay" in model.sections):
        raise UserError("evaluation.gate_floor is for QDecay, which this model lacks; remove it")
    if settings.rope_scaling and "rope" not in model.sections:
        raise UserError("evaluation.rope_scaling is for RoPE, which this model lacks; remove it")
    is_scaled = (settings.length_scale or model.length_scale) != "none"
    stretches = "original_length" in SCALING_KEYS[settings.rope_scaling or "none"]
    if settings.trained_length and not (is_scaled or stretches):
        raise UserError("evaluation.trained_length needs an evaluation.length_scale; give one")

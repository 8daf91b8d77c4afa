"""Open a Hugging Face model, or a run, for decoding and evaluation."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedTokenizerFast,
)

from data_prep.tokenization.model_files import HubFiles, ModelFiles
from data_prep.tokenization.tokenizer import id_rules
from pretrain.checkpoint.finding import find_checkpoint
from pretrain.decoding.memory import memory_guard
from pretrain.errors import UserError

from .device_map import placement
from .exporting.cache import cache_folder, cached_export
from .exporting.export import export
from .importing.config import UnsupportedError, read_config, with_readable_rope
from .modeling.configuration_decay import DecayConfig
from .modeling.modeling_decay import DecayForCausalLM
from .rescaled_model import rescaled_model
from .rescaling import Rescaling
from .strict_loading import load_whole

_ADVICE = "give a run, an export or a Hugging Face name"


def load_model(
    source: str,
    trust_remote_code: bool = False,
    step: int | None = None,
    dtype: str | None = None,
    rescaling: Rescaling | None = None,
    device_map: str | None = None,
) -> tuple[Any, Any]:
    """Return the model and its tokenizer. A run, a checkpoint or an import is exported first.

    Built-in encodings run on the installed code. A model's own code runs only if it is trusted.
    `device_map` is the flag's text: `auto`, or limits such as `0=20GiB,cpu=60GiB`. With one,
    `model.device` may be meta, so put inputs on `input_device(model)`.
    """
    options: dict[str, Any] = {"dtype": dtype or "auto", "use_safetensors": True}
    advice = "spread it with --device-map auto, or lower the limits given there"
    with ExitStack() as files, memory_guard(f"loading {source}", advice):
        if device_map is not None:
            options |= placement(device_map, files.enter_context(tempfile.TemporaryDirectory()))
        opened = as_hugging_face(source, trust_remote_code, step)
        folder, trained_length = files.enter_context(opened)
        try:
            stored, _ = PretrainedConfig.get_config_dict(folder)
            is_ours = stored.get("model_type") == DecayConfig.model_type
            is_builtin = (
                is_ours and not DecayConfig.from_dict(stored).as_architecture().user_classes
            )
            if is_ours and not (is_builtin or trust_remote_code):
                raise _untrusted(source)
            trust = {"trust_remote_code": trust_remote_code}
            if rescaling and rescaling.changes(stored):
                model = rescaled_model(folder, stored, source, rescaling, trained_length, options)
            elif is_builtin:
                model = load_whole(DecayForCausalLM, folder, source, **options)
            else:
                if with_readable_rope(stored) is not stored:
                    options["config"] = read_config(stored)[1]
                model = load_whole(AutoModelForCausalLM, folder, source, **options, **trust)
            # A stock model's type chooses its tokenizer's class, even if it now runs on our code.
            config = {"config": model.config} if is_ours else {}
            tokenizer = AutoTokenizer.from_pretrained(folder, **config, **trust)
            tokenizer = _as_written(tokenizer, folder)
        except UnsupportedError as error:
            raise UserError(f"cannot load {source}: {error}") from None
        except (OSError, ValueError, SafetensorError) as error:
            cause = str(error).strip().partition("\n")[0]
            # transformers 4 cannot leave a whole model on the disk.
            advice = "raise the limits of --device-map" if "device disk" in cause else _ADVICE
            raise UserError(f"cannot load {source} ({cause}); {advice}") from None
        if device_map is None:
            model.to("cuda" if torch.cuda.is_available() else "cpu")
        else:  # weights on the disk are read for as long as the model lives
            weakref.finalize(model, files.pop_all().close)
    if model.config.model_type != DecayConfig.model_type:
        _keep_off_cudnn(model)
    return model, tokenizer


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
        if not is_folder:
            files = HubFiles(source)
            files.fetch_settings()
            files.fetch_weights()
        yield (str(path) if is_folder else source), None
        return
    folder = cache_folder(checkpoint)
    if not (folder and folder.exists()):  # only now is it worth reading the weights for damage
        checkpoint = find_checkpoint(path, step) or checkpoint
    if checkpoint.user_sources() and not trust_remote_code:
        raise _untrusted(source)

    if cached := cached_export(checkpoint, trust_remote_code):
        yield str(cached), checkpoint.architecture.trained_length
    else:
        with tempfile.TemporaryDirectory() as scratch:
            export(checkpoint.path, Path(scratch, "model"), trust_remote_code=trust_remote_code)
            yield f"{scratch}/model", checkpoint.architecture.trained_length


def _keep_off_cudnn(model: Any) -> None:
    """Turn cuDNN's attention off during the model's calls, since it plans anew for each length.

    The switch is the whole process's, and a trainer in that process wants it on.
    """
    for module in {model, model.base_model}:  # either may be called without the other
        module.register_forward_pre_hook(_disable_cudnn)
        module.register_forward_hook(_restore_cudnn, always_call=True)


def _disable_cudnn(module: Any, _: Any) -> None:
    if not torch.compiler.is_compiling():  # a compiled step has one shape, and so one plan
        module._had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)


def _restore_cudnn(module: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        torch.backends.cuda.enable_cudnn_sdp(module._had_cudnn)


def _as_written(tokenizer: Any, folder: str) -> Any:
    """The tokenizer with the ids that its tokenizer.json gives.

    transformers 5 rebuilds a tokenizer from its class, which can change the ids.
    """
    path = (ModelFiles if Path(folder).is_dir() else HubFiles)(folder).file("tokenizer.json")
    is_stock = type(tokenizer).__module__.startswith("transformers.")
    if not (path and is_stock and tokenizer.is_fast) or type(tokenizer) is PreTrainedTokenizerFast:
        return tokenizer
    stored = Tokenizer.from_file(str(path))
    ours, theirs = (id_rules(x.to_str()) for x in (stored, tokenizer.backend_tokenizer))
    if all(ours[part] == theirs[part] for part in ("normalizer", "pre_tokenizer")):
        return tokenizer
    kept = (
        "chat_template", "model_max_length", "split_special_tokens", "padding_side",
        "truncation_side",
    )  # fmt: skip
    settings = tokenizer.special_tokens_map | {name: getattr(tokenizer, name) for name in kept}
    stored.add_tokens([x for _, x in sorted(tokenizer.added_tokens_decoder.items())])
    written = PreTrainedTokenizerFast(tokenizer_object=stored, **settings)
    written.model_input_names = ["input_ids", "attention_mask"]
    return written


def _untrusted(name: str) -> UserError:
    return UserError(f"{name} has code of its own; to run it, add --trust-remote-code")

import argparse
import re
from pathlib import Path

from pretrain.cli.arguments import add_length_scale, step_number, token_count

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="RUN", help="a run folder, a checkpoint or an import")
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    add(
        "--step", type=_steps, default=[], metavar="N[,N...]",
        help="a step that the run has kept, or several to average; default: its newest",
    )  # fmt: skip
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: the training dtype")
    add("--shard-size", type=_size, default="2GB", metavar="SIZE", help="default: 2GB")
    add(
        "--context", type=token_count, metavar="TOKENS", help="the max_position_embeddings to state"
    )
    add_length_scale(parser)
    add("--skip-check", action="store_true", help="do not compare its logits with the trainer's")
    add("--trust-remote-code", action="store_true", help="run the encoding of someone else's run")


def run(options: argparse.Namespace) -> None:
    from pretrain.hf.exporting.export import export
    from pretrain.hf.exporting.model_card import describe_check, describe_steps
    from pretrain.hf.rescaling import Rescaling

    step, config, comparison = export(
        options.source,
        options.out,
        step=options.step,
        dtype=options.dtype,
        shard_size=options.shard_size,
        context=options.context,
        check=not options.skip_check,
        trust_remote_code=options.trust_remote_code,
        rescaling=Rescaling(options.length_scale, options.trained_length),
    )
    kind = f"{config['architectures'][0]} in {config['dtype']}"
    is_average = len(options.step) > 1
    what = f"the mean of {describe_steps(options.step)}" if is_average else f"step {step}"
    print(f"Exported {what} of {options.source} to {options.out}: {kind}.")
    if comparison and is_average:
        print(describe_check(comparison, len(options.step)))
    elif comparison:
        error, limit = comparison
        print(f"Its logits differ from the checkpoint's by {error:.1e}; the limit is {limit:.1e}.")


def _steps(text: str) -> list[int]:
    try:
        return [step_number(word) for word in text.split(",")]
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a step, or a list of steps such as 800,900,1000"
        ) from None


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([kmg]?)b?", text.lower())
    if not match or not (size := int(float(match[1]) * _UNITS[match[2]])):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GB")
    return size

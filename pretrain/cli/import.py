# ruff: noqa: N999  # a command's module has the command's name
import argparse
import shlex
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a Llama, Mistral, Qwen2, Qwen3 or SmolLM3: a folder or a Hub name",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")


def run(options: argparse.Namespace) -> None:
    from pretrain.hf.importing.import_model import import_model

    out, sizes = options.out, import_model(options.model, options.out)
    print(
        f"Imported {options.model} to {out}: {sizes.layers} layers of width {sizes.width}, "
        f"with {sizes.heads} heads and {sizes.kv_heads} for keys and values.\n\nNext:"
    )
    for command in (
        ["prepare", "YOUR_TEXT", "--out", "data/mine", "--tokenizer", f"{out}/tokenizer"],
        ["train", "tiny", f"init_from={out}", "data.path=data/mine", "train.lr=1e-4"],
    ):
        print("  pretrain", shlex.join(command))

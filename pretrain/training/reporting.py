"""What rank 0 shows and records while the loop runs."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tokenizers import Tokenizer
from tqdm import tqdm

from pretrain.config.model import ENCODING_SECTIONS, ModelConfig
from pretrain.data.cut_answers import cut_answers_notice
from pretrain.data.loader import validation_sequences
from pretrain.data.packed_windows import PackedWindows
from pretrain.runs.folder import SKIPPED, open_run_folder
from pretrain.runs.metrics import append_metrics
from pretrain.runs.rows import append_rows
from pretrain.tracking import mirroring

from .notices import steering_lines
from .preflight import RunSpec

_BAR = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}{postfix}, {remaining} left"
_SECONDS_BETWEEN_LOG_LINES = 15
_TOKENS_SHOWN = 32  # of each sequence of a skipped batch


@contextlib.contextmanager
def reporting(spec: RunSpec, step: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that takes each step's row of metrics."""
    config = spec.config
    record = open_run_folder(config, step, spec.metadata.phases, spec.steering.rewind)
    print(*_opening_lines(spec, step), *steering_lines(spec, record), sep="\n", file=sys.stderr)
    if record.reached > step:
        print(f"The unsaved steps up to {record.reached:,} are trained again.", file=sys.stderr)
    interval = 0.2 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_LINES
    validation = ""

    def report(row: dict[str, Any]) -> None:
        nonlocal step, validation
        step = row["step"]
        append_metrics(config.run_dir, row)
        if "validation_loss" in row:
            validation = f", validation {row['validation_loss']:.3f}"
        if row["loss"] is not None:
            if row.get("spike") or not math.isfinite(row["grad_norm"]):
                _log_batch(spec, step)
                why = (
                    f"has a norm of {row['grad_norm']:.3g}" if row.get("spike") else "is not finite"
                )
                bar.write(
                    f"Step {step} was skipped: its gradient {why}. See {SKIPPED}.", sys.stderr
                )
            rate = f"{row['tokens_per_second']:,.0f} tokens/s"
            bar.set_postfix_str(f"loss {row['loss']:.3f}{validation}, {rate}", refresh=False)
        bar.update(step - bar.n)

    with mirroring(config) as mirror:
        with tqdm(
            total=spec.last_step,
            initial=step,
            bar_format=_BAR,
            mininterval=interval,
            maxinterval=60,
        ) as bar:
            yield report
        if step < spec.last_step:
            mirror.status = "KILLED"
            print(
                f"Stopped at step {step:,}, with nothing lost. Run again to resume.",
                file=sys.stderr,
            )


def _log_batch(spec: RunSpec, step: int) -> None:
    tokenizer = Tokenizer.from_buffer(spec.tokenizer["tokenizer.json"])
    sequences = []
    for sequence in spec.phase.sequences(step):
        source, number = spec.mix.locate(sequence)
        windows = spec.mix.windows[source]
        sequences.append({
            "source": spec.mix.sources[source].name,
            "tokens": list(windows.ranges(number)),
            "begins": tokenizer.decode(windows.read(number).tokens[:_TOKENS_SHOWN].tolist()),
        })  # fmt: skip
    append_rows(spec.config.run_dir / SKIPPED, [{"step": step, "sequences": sequences}])


def _opening_lines(spec: RunSpec, step: int) -> Iterator[str]:
    config, parallel, train = spec.config, spec.config.parallel, spec.config.train
    sizes, model, user = spec.architecture, config.model, spec.user_code.sources.get("encoding")
    method = f" ({parallel.context_method})" * (parallel.context > 1)
    yield (
        f"{'Resuming' if step else 'Training'} {sizes.encoding_label} in {config.run_dir}: "
        f"data {parallel.data} × context {parallel.context}{method} × tensor {parallel.tensor} × "
        f"pipeline {parallel.pipeline}, micro-batch {config.micro_batch}, "
        f"ZeRO-{config.zero_stage}, {train.dtype}, attention backend {spec.backend}"
    )
    if parallel.context == 1 and parallel.context_method != "ring":
        yield "parallel.context_method has no effect with parallel.context=1."
    if spec.parent:
        yield f"It starts from {spec.parent.path}."
    steps = max(0, train.steps - spec.phase.steps_before)
    counts = spec.mix.counts(steps * train.global_batch)
    for source, windows, count in zip(spec.mix.sources, spec.mix.windows, counts, strict=True):
        first, last = windows.epochs(0), windows.epochs(count)
        yield (
            f"{source.name}: {steps:,} steps are {last - first:,.3g} epochs of "
            f"{windows.tokens:,} tokens{f', starting {first:,.3g} epochs in' if first else ''}."
        )
        if isinstance(windows, PackedWindows):
            yield f"{source.name} is packed by best fit, with {windows.padding:.2%} padding."
        if source.dataset.has_answers:
            yield f"{source.name} has answers, and the loss leaves out their prompts."
            yield from filter(None, [cut_answers_notice(source, "train", train.seq_len)])
    yield from (f"Documents may come again: {reason}." for reason in spec.repeats)
    for source in spec.sources if config.validation.sequences else ():
        if source.dataset.tokens("validation", source.min_length) < 2:
            yield f"{source.name} has no validation documents, and so no validation loss."
        elif source.dataset.has_answers:
            yield from filter(None, [cut_answers_notice(source, "validation", train.seq_len)])
            if not validation_sequences(source, config):
                yield f"{source.name} has no answer to validate on, and so no validation loss."
    for section in ENCODING_SECTIONS:
        if getattr(model, section) == getattr(ModelConfig(), section):
            continue
        is_read_apart = {"qdecay": sizes.cutoff, "decay": sizes.protected}.get(section)
        if section not in model.sections and not is_read_apart:
            yield f"model.{section} has no effect on this encoding."
        elif user and not model.parts and "site.rope" not in user:
            yield "model.rope has no effect on this encoding, unless it reads site.rope."
    if train.reach_penalty and not sizes.cutoff:
        yield "train.reach_penalty has no cutoff here, which can cost recall at longer lengths."
    if step >= spec.last_step:
        yield from filter(None, [spec.unsaved_length_scale])
    elif spec.resume and (before := spec.resume.architecture.length_scale) != sizes.length_scale:
        yield (
            f"model.length_scale was {before} and is now {sizes.length_scale}. Training is the "
            f"same; logits past {sizes.trained_length or train.seq_len:,} tokens are not."
        )

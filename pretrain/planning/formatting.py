"""Turn a plan into the lines that `pretrain plan` prints."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from pretrain.config import Config
from pretrain.planning import disk
from pretrain.tables import aligned
from pretrain.training.fitting import USABLE_MEMORY

from .layouts import Estimator, Layout
from .pairs import trained_off_share
from .plan import Plan
from .rates import GpuCheck, Rates
from .traffic import traffic

_LAYOUTS_SHOWN = 8
_LONG_WINDOW = 8192  # tokens
_RATES = {
    "weights": "weights",
    "decay": "attention with decay",
    "dense": "attention without",
    "packed": "that on packed rows",
}


def describe(plan: Plan, estimator: Estimator, basis: Iterable[str]) -> Iterator[str]:
    """Describe a run's model, data, memory, time and disk. `basis` lists the assumptions."""
    config, model, train = plan.config, plan.model, plan.config.train
    yield (
        f"Model: {model.parameters:,} parameters, {model.embeddings:,} of them in embeddings and "
        f"{model.gates:,} in gates; {model.trained:,} are trained."
    )
    yield f"  A vocabulary of {model.sizes.vocab_size:,}, from {plan.vocabulary_from}."
    yield (
        f"\nData: {plan.tokens:,} tokens, in {train.steps:,} steps of {train.global_batch:,} "
        f"sequences of {train.seq_len:,}."
    )
    for source in plan.sources:
        supply = "not prepared yet" if source.available is None else "it has no such documents"
        if source.available:
            supply = f"{source.tokens / source.available:,.3g} epochs of {source.available:,}"
        if source.padding:
            supply += f", with {source.padding:.2%} padding"
        yield f"  {source.name}: {source.share:.1%}, {source.tokens:,.0f} tokens; {supply}"
    yield from _context(plan)

    yield f"\nLayout: {config.parallel.ranks} ranks, {_keys(config)}"
    on_gpu, on_cpu = plan.on_gpu, plan.on_cpu
    names = (f"  {name}" for name in (*on_gpu._fields, "total"))
    rows = zip(names, *(map(_bytes, (*x, x.total)) for x in (on_gpu, on_cpu)), strict=True)
    yield ""
    yield from aligned([("Memory of the fullest rank", "GPU (estimate)", "CPU"), *rows], (1, 2))
    yield f"  Beside a GPU, a save pins {_bytes(on_cpu.saving)} or more of host memory a rank."
    sent = ", ".join(f"{x} {_bytes(y)}" for x, y in traffic(model, config)._asdict().items())
    yield f"\nSent by a rank in a step (estimate): {sent}"
    yield from _time(plan, estimator)
    yield from (f"  {line}" for line in basis)

    one, end = disk.checkpoint(model, config), disk.all_checkpoints(model, config)
    yield f"\nDisk: a checkpoint is {_bytes(one.size)} in {one.files:,} files."
    yield f"  Those kept at the end are {_bytes(end.size)} in {end.files:,}; a save adds one more."
    for source in plan.sources:
        if source.dataset:
            files = source.dataset.manifest.files()
            size = _bytes(sum(file.size for file in files))
            yield f"  {source.name} is {size} in {len(files) + 1:,} files."


def _context(plan: Plan) -> Iterator[str]:
    length, contexts = plan.config.train.seq_len, plan.contexts
    is_long = length >= _LONG_WINDOW
    if contexts is None:
        yield "  Until the data is prepared, each sequence is taken to be one document."
        if is_long:
            yield "  Web pages would give far less context; prepare the data to see how much."
        return
    each = ", ".join(f"{name} {x:,.0f}" for name, x in contexts.by_source.items())
    yield (
        f"  Mean context: {contexts.mean:,.0f} tokens{f' ({each})' * (len(plan.sources) > 1)}, in "
        f"the first {len(contexts.keys):,} sequences. One document would give {length // 2:,}."
    )
    if is_long and contexts.mean < length / 8:
        yield (
            f"  Warning: windows of {length:,} tokens are filled with short documents, which teach "
            f"no long context. Add a source with min_length: {length // 4}, or lower train.seq_len."
        )


def _time(plan: Plan, estimator: Estimator) -> Iterator[str]:
    config, train = plan.config, plan.config.train
    time = estimator.assess(config).time
    hours = train.steps * time.total / 3600
    yield (
        f"\nTime (estimate): {_seconds(time.total)} a step, "
        f"{train.global_batch * train.seq_len / time.total:,.0f} tokens/s; {_figure(hours)} hours, "
        f"{_figure(hours * config.parallel.ranks)} GPU-hours."
    )
    parts = (f"{name} {x / time.total:.0%}" for name, x in time._asdict().items() if x > 0)
    yield f"  Of a step: {', '.join(parts)}."
    pairs = estimator.pairs
    yield f"  Attention computes {pairs.share:.1%} of the causal triangle."
    if pairs.share < 0.99 * (most := pairs.unpruned_share):
        slowest = plan.estimator(estimator.rates, most).assess(config).time.total
        yield f"  If decay pruned nothing: {most:.1%}, and {_seconds(slowest)} a step."
    if config.parallel.context > 1:
        layouts = estimator.methods(config)
        methods = (
            f"{x.config.parallel.context_method} {_seconds(x.time.total)} in {_bytes(x.memory)}"
            for x in layouts
        )
        yield f"  By parallel.context_method, the likely fastest first: {', '.join(methods)}."


def describe_basis(
    plan: Plan, rates: Rates, check: GpuCheck | None, run: Path | None
) -> Iterator[str]:
    """Say which of the estimate's pairs and rates were measured, and which are assumed."""
    if run:
        yield f"The pairs are as {run} measured them."
    elif off := trained_off_share(plan.model, plan.config):
        penalty = "with" if plan.config.train.reach_penalty else "without"
        yield (
            f"Gates are taken as trained {penalty} the reach penalty: {off:.0%} of queries have "
            "no decay. For your own model's, give --pairs RUN."
        )
    measured = check.rates if check else {}
    flops = (
        f"{_figure(getattr(rates, name) / 1e12)} for {text} "
        f"({'measured' if name in measured else 'assumed'})"
        for name, text in _RATES.items()
    )
    yield f"TFLOP/s: {', '.join(flops)}."
    if check and check.small:
        yield "Warning: that check ran on a CPU at tiny sizes, and says nothing about a GPU."
    inside, between = (_figure(x / 1e9) for x in (rates.inside, rates.between))
    yield f"GB/s for each GPU: {inside} inside a node of eight, {between} between nodes."


def describe_layouts(layouts: list[Layout], gpus: int, gpu_bytes: float) -> Iterator[str]:
    """List the fastest layouts, each with the keys that choose it."""
    machine = f"{gpus} × {_bytes(gpu_bytes)} with {1 - USABLE_MEMORY:.0%} to spare"
    if not layouts:
        yield f"\nNo layout fits {machine} (estimate). Try more --gpus, or another global_batch."
        return
    yield f"\n{len(layouts)} layouts fit {machine}. The likely fastest first (estimates):"
    rows = [
        (_seconds(time.total), _bytes(held), f"{time.idle / time.total:.0%}", _keys(config))
        for config, held, time in layouts[:_LAYOUTS_SHOWN]
    ]
    yield from (f"  {x}" for x in aligned([("step", "memory", "idle", "keys"), *rows], range(3)))


def _keys(config: Config) -> str:
    """The config's layout as overrides, ready to paste."""
    parallel = config.parallel.model_dump(include={"data", "tensor", "context", "pipeline"})
    keys = [f"parallel.{name}={size}" for name, size in parallel.items()]
    keys += [
        f"parallel.context_method={config.parallel.context_method}",
        f"parallel.zero={config.zero_stage}",
        f"train.micro_batch={config.micro_batch}",
    ]
    return " ".join([*keys, f"train.recompute={str(config.train.recompute).lower()}"])


def _seconds(seconds: float) -> str:
    return f"{_figure(seconds)} s" if seconds >= 0.1 else f"{_figure(1000 * seconds)} ms"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _bytes(size: float) -> str:
    unit, name = next((x for x in ((1e12, "TB"), (1e9, "GB")) if size >= x[0]), (1e6, "MB"))
    return f"{size / unit:,.1f} {name}"

"""A plan, for people to read."""

from collections.abc import Iterator

from pretrain.config import Config
from pretrain.planning import disk

from .layouts import Layout, fitting_layouts
from .memory import memory
from .plan import Plan
from .traffic import traffic

_LAYOUTS_SHOWN = 8


def describe(plan: Plan, gpus: int, gpu_bytes: float) -> Iterator[str]:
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

    yield f"\nLayout: {config.parallel.ranks} ranks, {_keys(config)}"
    on_gpu, on_cpu = (memory(model, config, device) for device in ("cuda", "cpu"))
    yield f"\n{'Memory of the fullest rank':28}{'GPU (estimate)':>16}{'CPU':>12}"
    rows = zip([*on_gpu._fields, "total"], *([*x, x.total] for x in (on_gpu, on_cpu)), strict=True)
    for name, gpu, cpu in rows:
        yield f"  {name:26}{_bytes(gpu):>16}{_bytes(cpu):>12}"
    yield f"  Beside a GPU, a save pins {_bytes(on_cpu.saving)} or more of host memory a rank."
    sent = ", ".join(f"{x} {_bytes(y)}" for x, y in traffic(model, config)._asdict().items())
    yield f"\nSent by a rank in a step (estimate): {sent}"

    one, end = disk.checkpoint(model, config), disk.all_checkpoints(model, config)
    yield f"\nDisk: a checkpoint is {_bytes(one.size)} in {one.files:,} files."
    yield f"  Those kept at the end are {_bytes(end.size)} in {end.files:,}; a save adds one more."
    for source in plan.sources:
        if source.dataset:
            files = source.dataset.manifest.files()
            size = _bytes(sum(file.size for file in files))
            yield f"  {source.name} is {size} in {len(files) + 1:,} files."
    yield from _layouts(fitting_layouts(model, config, gpus, gpu_bytes), gpus, gpu_bytes)


def _layouts(layouts: list[Layout], gpus: int, gpu_bytes: float) -> Iterator[str]:
    machine = f"{gpus} × {_bytes(gpu_bytes)}"
    if not layouts:
        yield f"\nNo layout fits {machine} (estimate). Try more --gpus, or another global_batch."
        return
    yield f"\n{len(layouts)} layouts fit {machine}. The likely fastest first (estimates):"
    yield f"  {'memory':>9}{'sent':>10}{'idle':>6}  keys"
    for config, held, sent, idle, _ in layouts[:_LAYOUTS_SHOWN]:
        yield f"  {_bytes(held):>9}{_bytes(sum(sent)):>10}{idle:6.0%}  {_keys(config)}"


def _keys(config: Config) -> str:
    """As overrides, ready to paste."""
    parallel = config.parallel.model_dump(include={"data", "tensor", "context", "pipeline"})
    keys = [f"parallel.{name}={size}" for name, size in parallel.items()]
    keys += [
        f"parallel.zero={config.parallel.zero_stage}",
        f"train.micro_batch={config.micro_batch}",
    ]
    return " ".join([*keys, f"train.recompute={str(config.train.recompute).lower()}"])


def _bytes(size: float) -> str:
    unit, name = next((x for x in ((1e12, "TB"), (1e9, "GB")) if size >= x[0]), (1e6, "MB"))
    return f"{size / unit:,.1f} {name}"

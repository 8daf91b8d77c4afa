"""Search the layouts of a number of GPUs for those that fit, and rank them by time."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, get_args

from pretrain.config import Config
from pretrain.config.training import ContextMethod
from pretrain.errors import UserError
from pretrain.parallel.layout import check_layout
from pretrain.training.fitting import USABLE_MEMORY, filling_gpu
from pretrain.training.memory import memory
from pretrain.training.sizes import ModelSizes

from .pairs import Pairs
from .rates import NODE, Rates
from .timing import StepTime, step_time


class Layout(NamedTuple):
    """One way to run a config, with its estimated bytes on a GPU and its time for a step."""

    config: Config
    memory: float
    time: StepTime


class Estimator(NamedTuple):
    """Estimates the memory and the time of one model in any layout."""

    model: ModelSizes
    pairs: Pairs
    rates: Rates
    gpu_bytes: float

    def assess(self, config: Config) -> Layout:
        """Estimate a config, with the micro-batch that it would get."""
        config = filling_gpu(config, self.model, self.gpu_bytes)
        held = memory(self.model, config, "cuda").total
        return Layout(config, held, step_time(self.model, config, self.pairs, self.rates))

    def methods(self, config: Config) -> list[Layout]:
        """The config's own layout, with each context method that its heads allow."""
        variants = (_variant(config, {"context_method": x}, {}) for x in get_args(ContextMethod))
        return _fastest_first(map(self.assess, filter(None, variants)))

    def fitting_layouts(self, config: Config, gpus: int) -> list[Layout]:
        """The fastest way to run each split of `gpus`, by each method, with a margin of memory."""
        found, limit = [], USABLE_MEMORY * self.gpu_bytes
        for split in _splits(gpus):
            layouts = map(self.assess, _variants(config, split))
            found += _fastest_first(x for x in layouts if x.memory <= limit)[:1]
        return _fastest_first(found)


def _fastest_first(layouts: Iterable[Layout]) -> list[Layout]:
    return sorted(layouts, key=lambda layout: layout.time.total)


def _splits(gpus: int) -> Iterator[dict[str, Any]]:
    """Every way to divide `gpus` among the kinds of parallelism, as keys of `parallel`."""
    divisors = [n for n in range(1, gpus + 1) if gpus % n == 0]
    for tensor in (n for n in divisors if n <= NODE):
        for context, pipeline in itertools.product(divisors, repeat=2):
            data, rest = divmod(gpus, tensor * context * pipeline)
            split = {"data": data, "tensor": tensor, "context": context, "pipeline": pipeline}
            for method in () if rest else get_args(ContextMethod) if context > 1 else ("ring",):
                yield split | {"context_method": method}


def _variants(config: Config, split: dict[str, Any]) -> Iterator[Config]:
    recomputes = (False, "keep_attention", True)
    for zero, recompute, micro_batch in itertools.product(("auto", 2, 3), recomputes, (None, 1)):
        train = {"recompute": recompute, "micro_batch": micro_batch}
        if variant := _variant(config, split | {"zero": zero}, train):
            yield variant


def _variant(config: Config, parallel: dict[str, Any], train: dict[str, Any]) -> Config | None:
    """The config with these keys changed, or None if that layout could not run."""
    variant = config.model_copy(
        update={
            "parallel": config.parallel.model_copy(update=parallel),
            "train": config.train.model_copy(update=train),
        }
    )
    try:
        check_layout(variant)
    except UserError:
        return None
    return variant

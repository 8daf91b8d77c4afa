"""Gather a plan from a config, and from its data if that is prepared."""

import os
from typing import NamedTuple

from data_prep.dataset import Dataset
from data_prep.errors import DataError
from data_prep.shards.manifest import MANIFEST
from data_prep.tokenization.loading import load_tokenizer
from pretrain.config import Config
from pretrain.data.packed_windows import PackedWindows
from pretrain.model.from_config import architecture_from
from pretrain.runs.init_from import find_start
from pretrain.training.preflight import check_config

from .contexts import Contexts, one_document, sampled
from .layouts import Estimator
from .pairs import Pairs
from .rates import Rates
from .sizes import ModelSizes

# The presets' tokenizer, so that they can be planned at once and offline.
_KNOWN_VOCABULARIES = {"openai-community/gpt2": 50_257}


class SourcePlan(NamedTuple):
    name: str
    share: float
    tokens: float  # that the run takes from it
    dataset: Dataset | None  # None until it is prepared
    available: int | None
    padding: float = 0.0  # its share of the sequences' tokens


class Plan(NamedTuple):
    config: Config
    model: ModelSizes
    vocabulary_from: str
    tokens: int
    sources: list[SourcePlan]
    contexts: Contexts | None  # None until all the data is prepared

    def estimator(self, rates: Rates, share: float | None = None) -> Estimator:
        """`share` is that of the pairs, if a run has measured it."""
        contexts = self.contexts or one_document(self.config)
        return Estimator(self.model, Pairs(self.model, self.config, contexts, share), rates)


def make_plan(config: Config, vocab_size: int | None = None) -> Plan:
    """Raises `UserError` for a config that could not train, and writes nothing."""
    user, _ = check_config(config, for_gpu=True)
    tokens = config.train.steps * config.train.global_batch * config.train.seq_len
    settings = config.data.named_sources()
    sources = []
    for name, source in settings.items():
        share = source.weight / sum(x.weight for x in settings.values())
        dataset = Dataset(source.path) if os.path.lexists(source.path / MANIFEST) else None
        available = dataset.tokens("train", source.min_length) if dataset else None
        padding = 0.0
        if dataset and available and (config.data.packing == "best_fit" or dataset.has_answers):
            packed = PackedWindows(dataset, "train", config.train.seq_len, 0, source.min_length)
            available, padding = packed.tokens, packed.padding
        taken = share * tokens * (1 - padding)
        sources.append(SourcePlan(name, share, taken, dataset, available, padding))
    size, origin = (vocab_size, "--vocab-size") if vocab_size else _vocabulary(config, sources)
    model = ModelSizes(config, architecture_from(config, size), user.classes)
    ready = sources and all(x.dataset and (x.available or not x.share) for x in sources)
    return Plan(config, model, origin, tokens, sources, sampled(config) if ready else None)


def _vocabulary(config: Config, sources: list[SourcePlan]) -> tuple[int, str]:
    if config.init_from:
        return find_start(config).architecture.vocab_size, "init_from"
    if dataset := next((source.dataset for source in sources if source.dataset), None):
        return dataset.vocab_size, "the data"
    name = config.data.tokenizer
    try:
        size = _KNOWN_VOCABULARIES.get(name) or load_tokenizer(name).vocab_size
    except DataError as error:
        raise DataError(f"{error} Or plan without it: give --vocab-size.") from None
    return size, f"data.tokenizer={name}"

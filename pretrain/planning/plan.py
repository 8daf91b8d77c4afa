"""Gather a plan from a config, and from its data if that is prepared."""

import os
from typing import NamedTuple

from data_prep.dataset import Dataset
from data_prep.errors import DataError
from data_prep.shards.manifest import MANIFEST
from data_prep.tokenization.loading import load_tokenizer
from pretrain.config import Config
from pretrain.data.max_length import DatasetUpTo
from pretrain.data.packed_windows import PackedWindows
from pretrain.model.from_config import architecture_from
from pretrain.runs.init_from import find_start
from pretrain.training.fitting import filling_gpu, with_dtype
from pretrain.training.memory import Memory, memory
from pretrain.training.preflight import check_config
from pretrain.training.sizes import ModelSizes

from .contexts import Contexts, one_document, sampled
from .layouts import Estimator
from .pairs import Pairs, trained_off_share
from .rates import GPU_BYTES, Rates

# The presets' tokenizer, so that they can be planned at once and offline.
_KNOWN_VOCABULARIES = {"openai-community/gpt2": 50_257}


class SourcePlan(NamedTuple):
    """How much a run takes from one source, and how much that source has."""

    name: str
    share: float
    tokens: float  # that the run takes from it
    dataset: Dataset | None  # None until it is prepared
    available: int | None
    padding: float = 0.0  # its share of the sequences' tokens


class Plan(NamedTuple):
    """A run's model, data and memory, from which its time is estimated."""

    config: Config  # with the dtype and the micro-batch that a GPU would get
    model: ModelSizes
    vocabulary_from: str
    tokens: int
    sources: list[SourcePlan]
    contexts: Contexts | None  # None until all the data is prepared
    gpu_bytes: float
    on_gpu: Memory
    on_cpu: Memory

    def estimator(self, rates: Rates, share: float | None = None) -> Estimator:
        """An estimator for trained gates, or for a measured `share` of the causal triangle."""
        config, model = self.config, self.model
        contexts, off = self.contexts or one_document(config), trained_off_share(model, config)
        return Estimator(model, Pairs(model, config, contexts, off, share), rates, self.gpu_bytes)


def make_plan(config: Config, vocab_size: int | None = None, gpu_bytes: float = GPU_BYTES) -> Plan:
    """Plan a run on GPUs of `gpu_bytes`. Raises `UserError` if the config could not train."""
    user, _ = check_config(config, for_gpu=True)
    tokens = config.train.steps * config.train.global_batch * config.train.seq_len
    settings = config.data.named_sources()
    sources = []
    for name, source in settings.items():
        share = source.weight / sum(x.weight for x in settings.values())
        is_prepared = os.path.lexists(source.path / MANIFEST)
        dataset = DatasetUpTo(source.path, source.max_length) if is_prepared else None
        available = dataset.tokens("train", source.min_length) if dataset else None
        padding = 0.0
        if dataset and available and (config.data.packing == "best_fit" or dataset.has_answers):
            packed = PackedWindows(dataset, "train", config.train.seq_len, 0, source.min_length)
            available, padding = packed.tokens, packed.padding
        taken = share * tokens * (1 - padding)
        sources.append(SourcePlan(name, share, taken, dataset, available, padding))
    size, origin = (vocab_size, "--vocab-size") if vocab_size else _vocabulary(config, sources)
    sizes = architecture_from(config, size)
    ready = sources and all(x.dataset and (x.available or not x.share) for x in sources)
    contexts = sampled(config) if ready else None
    for_cpu, for_gpu = (with_dtype(config, x) for x in (False, True))
    on_cpu = memory(ModelSizes(for_cpu, sizes, user.classes), for_cpu, "cpu")
    model = ModelSizes(for_gpu, sizes, user.classes)
    config = filling_gpu(for_gpu, model, gpu_bytes)
    on_gpu = memory(model, config, "cuda")
    return Plan(config, model, origin, tokens, sources, contexts, gpu_bytes, on_gpu, on_cpu)


def _vocabulary(config: Config, sources: list[SourcePlan]) -> tuple[int, str]:
    """The size of the vocabulary, and where that comes from."""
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

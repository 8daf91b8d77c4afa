"""Whether each source opens, reads, and still has the bytes that were prepared."""

import random
from collections.abc import Iterator

from data_prep.shards.manifest import StoredFile
from pretrain.config import Config
from pretrain.data.sources import Source, open_sources

from .finding import Finding

_HASHED_BYTES = 2 << 30  # of each source: a corpus may have terabytes


def check(config: Config) -> Iterator[Finding]:
    sources = config.data.named_sources()
    if not sources:
        yield Finding("skip", "none is named; add data.path=DIR to check it")
    elif pending := [name for name, x in sources.items() if x.inputs and not x.is_prepared]:
        yield Finding("skip", f"`pretrain submit` has yet to prepare {', '.join(pending)}")
    else:
        yield from map(_check_source, open_sources(config.data))


def _check_source(source: Source) -> Finding:
    dataset, hashed = source.dataset, 0
    files, budget = dataset.manifest.files(), _HASHED_BYTES
    for file in random.sample(files, len(files)):  # another sample each time
        if file.size <= budget:
            budget, hashed = budget - file.size, hashed + 1
            if StoredFile.describe(dataset.path, file.name) != file:
                remedy = "copy or prepare the data set again"
                return Finding("FAIL", f"{dataset.path / file.name} fails its checksum", remedy)
    tokens = dataset.tokens("train", source.min_length)
    dataset.read("train", max(0, tokens - 1024), tokens, source.min_length)
    return Finding(
        "ok",
        f"{dataset.path}: {tokens:,} tokens to train on; "
        f"{hashed:,} of {len(files):,} files were hashed, and match",
    )

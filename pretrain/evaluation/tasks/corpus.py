"""The texts that tasks read: a corpus in any form, or a run's validation documents."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer

from data_prep.dataset import Dataset
from data_prep.errors import DataError
from data_prep.preparation.tasks import plan_tasks, read_task
from data_prep.readers import Bad, Chat, locate
from data_prep.shards.manifest import MANIFEST
from data_prep.sources.inputs import InputFile, find_files
from pretrain.data.held_out import held_out_files

Source = str | list[InputFile]  # an input as the user names it, or some of its files


def held_out(source: str) -> Source:
    """Narrow a raw corpus with named splits to its validation files, or else its test files."""
    return source if _is_prepared(source) else held_out_files(find_files([source]))


def files_of(source: Source) -> list[InputFile]:
    return find_files([source]) if isinstance(source, str) else source


def documents(sources: Sequence[Source]) -> Iterator[str]:
    """Yield the sources' texts in turn: of a prepared one, its validation split, longest first.

    Documents with answers are left out: no model was trained to predict their prompts.
    """
    streams = [_prepared(str(x)) if _is_prepared(x) else _raw(x) for x in sources]
    turns = itertools.chain.from_iterable(itertools.zip_longest(*streams))
    return filter(None, turns)


def first_words(sources: Sequence[str], count: int) -> list[str]:
    words = (word for text in documents(sources) for word in text.split())
    return list(itertools.islice(words, count))


def _is_prepared(source: Source) -> bool:
    return isinstance(source, str) and Path(source, MANIFEST).is_file()


def _raw(source: Source) -> Iterator[str]:
    for task in plan_tasks(files_of(source), "text"):
        for file, record in read_task(task, "text", None, lambda _: None):
            if isinstance(record, Bad):
                raise DataError(locate(record, file).message(file.name))
            if isinstance(record, list | Chat):
                raise DataError(f"{file.name} holds prompts and answers; give plain text.")
            if not isinstance(record, str):
                raise DataError(f"{file.name} holds token ids; `pretrain prepare` it first.")
            yield record


def _prepared(source: str) -> Iterator[str]:
    dataset = Dataset(source)
    tokenizer = Tokenizer.from_file(str(dataset.tokenizer_dir / "tokenizer.json"))
    for ids in dataset.longest_first("validation"):
        yield tokenizer.decode(ids.tolist(), skip_special_tokens=False)

"""Train a byte-level BPE, which can encode any text, on a sample of a corpus."""

import os
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from data_prep.atomic import atomic_file
from data_prep.errors import DataError
from data_prep.preparation.tasks import TokenizeTask, plan_tasks, read_task
from data_prep.readers import Bad, Chat, Pieces, locate
from data_prep.sources.inputs import find_files
from data_prep.tokenization.tokenizer import END_OF_TEXT, DocumentTokenizer

_PIECE_CHARACTERS = 1 << 16  # the trainer keeps hundreds of texts in memory at once


def train_tokenizer(
    inputs: Sequence[str | Path],
    out: Path,
    *,
    vocab_size: int = 32_768,
    text_key: str = "text",
    skip_bad: bool = False,
    sample: int = 10**9,
) -> DocumentTokenizer:
    """Train a BPE on up to `sample` characters from all over the corpus, and save it in `out`."""
    out = Path(os.path.expanduser(out))
    if not 257 <= vocab_size <= 1 << 22:
        raise DataError(f"--vocab-size is {vocab_size}; give from 257 (the bytes and EOS) to 4M.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DataError(f"{out} exists and is not an empty folder. Choose another --out.")
    files = find_files(inputs, for_training=True)
    texts = _Sample(plan_tasks(files, text_key), text_key, skip_bad, sample)

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=sys.stderr.isatty(),
    )
    backend.train_from_iterator(texts.pieces(), trainer)
    if not texts.characters:
        raise DataError("found no text to train on. Check the inputs and --text-key.")
    tokenizer = DocumentTokenizer(backend, {"eos_token": END_OF_TEXT})
    out.mkdir(parents=True, exist_ok=True)
    for name, content in tokenizer.files().items():
        with atomic_file(out / name) as file:
            file.write(content.encode())
    return tokenizer


def _text(record: str | Pieces | Chat) -> str:
    if isinstance(record, Chat):
        return "\n".join(message["content"] for message in record.messages)
    return record if isinstance(record, str) else "".join(text for text, _ in record)


class _Sample:
    """Text from the start of each task, in proportion to its size. Unused quota rolls over."""

    def __init__(
        self, tasks: list[TokenizeTask], text_key: str, skip_bad: bool, limit: int
    ) -> None:
        self._tasks = random.Random(0).sample(tasks, len(tasks))
        self._text_key, self._skip_bad, self._limit, self.characters = text_key, skip_bad, limit, 0

    def pieces(self) -> Iterator[str]:
        total, passed = sum(task.size + 1 for task in self._tasks), 0
        for task in self._tasks:
            passed += task.size + 1
            for stream, record in read_task(task, self._text_key, None, lambda _: None):
                room = self._limit * passed // total - self.characters
                if room <= 0:
                    break
                if isinstance(record, str | list | Chat):
                    text = _text(record)[:room]
                    self.characters += len(text)
                    yield from (
                        text[n : n + _PIECE_CHARACTERS]
                        for n in range(0, len(text), _PIECE_CHARACTERS)
                    )
                elif not isinstance(record, Bad):
                    raise DataError(f"{stream.name} holds token ids. Train a tokenizer on text.")
                elif not self._skip_bad:
                    raise DataError(locate(record, stream).message(stream.name))

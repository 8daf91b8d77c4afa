"""Run a task and write its task file.

That is all token ids, a `ROW` per document, any flags, and a JSON footer. The flags are a byte for
each id and each EOS: 1 if it is no target. A task of plain text has none.
"""

import hashlib
import itertools
import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.atomic import atomic_file
from data_prep.errors import DataError
from data_prep.pool import ProgressCallback
from data_prep.preparation.tasks import TokenizeTask, read_task
from data_prep.preparation.tokenizing import Document, tokenize
from data_prep.readers import Bad, Chat, locate
from data_prep.tokenization.chat_template import ChatTemplate
from data_prep.tokenization.tokenizer import DocumentTokenizer

TASK_FILE_VERSION = 2  # in the name of all unfinished work, so that no older work is reused
ROW = np.dtype([("length", "<i8"), ("hash", ">u8", 2)])  # the added tokens are not counted
_ROWS_AT_ONCE = 1 << 15


def run_task(
    task: TokenizeTask,
    target: Path,
    tokenizer: DocumentTokenizer,
    text_key: str,
    skip_bad: bool,
    threads: int,
    advance: ProgressCallback,
) -> None:
    skipped: Counter[str] = Counter()
    examples: dict[str, str] = {}
    template, summary = ChatTemplate(tokenizer), dict[str, Any](chat_template="")

    def skip(record: Bad, name: str) -> None:
        if not skip_bad:
            raise DataError(f"{record.message(name)} (--skip-bad counts such records and goes on.)")
        skipped[record.reason] += 1
        examples.setdefault(record.reason, record.message(name))

    def documents() -> Iterator[Document]:
        for stream, record in records:
            chat = None
            if isinstance(record, Chat):
                chat, summary["chat_template"] = record, template.digest
                record = template.pieces(chat, stream.name)
            if not isinstance(record, Bad):
                yield Document(stream.name, record, chat)
            elif not skip_bad:
                skip(locate(record, stream), stream.name)
            else:
                # Name the part: a line number in the file would mean reading all earlier parts.
                part = f", part {stream.part + 1} of {stream.parts}" if stream.part else ""
                skip(record, stream.name + part)

    with (
        atomic_file(target) as file,
        tempfile.TemporaryFile(dir=target.parent) as rows,
        tempfile.TemporaryFile(dir=target.parent) as flags,
        closing(read_task(task, text_key, target.parent, advance)) as records,
        closing(tokenize(documents(), tokenizer, threads)) as batches,
    ):
        flag_count = 0
        for document, tokens in itertools.chain.from_iterable(batches):
            if isinstance(tokens, Bad):
                skip(tokens, document.file)
                continue
            ids, is_target = tokens
            if len(ids) == 0:
                skipped["no_tokens" if document.text else "empty"] += 1
                continue
            stored = ids.astype(tokenizer.dtype).tobytes()
            file.write(stored)
            rows.write(len(ids).to_bytes(8, "little") + _content_hash(document, stored))
            if is_target is not None:  # a gap reads as zeros, so plain text needs no writing
                flags.seek(flag_count)
                flags.write((~is_target).tobytes())
            flag_count += len(ids) + 1
        summary |= {"rows_at": file.tell(), "documents": rows.tell() // ROW.itemsize}
        if flags.tell():
            summary["flags_at"] = file.tell() + rows.tell()
            flags.truncate(flag_count)
        for section in (rows, flags):
            section.seek(0)
            shutil.copyfileobj(section, file)
        footer = json.dumps(summary | {"skipped": skipped, "examples": examples}).encode()
        file.write(footer + len(footer).to_bytes(8, "little"))


def _content_hash(document: Document, stored: bytes) -> bytes:
    """The hash that picks a document's split and finds copies. A chat's ignores the template."""
    content = document.chat.to_json() if document.chat else document.content
    if isinstance(content, list):
        content = json.dumps(content)
    return hashlib.sha256(content.encode() if isinstance(content, str) else stored).digest()[:16]


class TaskFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            file.seek(-8, 2)
            size = int.from_bytes(file.read(), "little")
            file.seek(-8 - size, 2)
            summary = json.loads(file.read(size))
        self.documents: int = summary["documents"]
        self.skipped: dict[str, int] = summary["skipped"]
        self.examples: dict[str, str] = summary["examples"]  # one bad record of each reason
        self.chat_template: str = summary["chat_template"]  # its digest; empty without chats
        self.flags_at: int | None = summary.get("flags_at")
        self._rows_at: int = summary["rows_at"]

    def rows(self) -> Iterator[np.ndarray]:
        with self.path.open("rb") as file:
            file.seek(self._rows_at)
            for first in range(0, self.documents, _ROWS_AT_ONCE):
                yield np.fromfile(file, ROW, min(_ROWS_AT_ONCE, self.documents - first))

"""Tar archives of webdataset samples or of plain files. Member names are never used as paths."""

import contextlib
import io
import itertools
import re
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from data_prep.sources.folders import is_junk

from . import records
from .records import Bad, BadFileError, Chat, InputStream, Record, over_limit
from .streams import COMPRESSED_SUFFIXES, open_bytes

_MAX_IN_MEMORY = 1 << 22  # bytes; a larger member is copied to a temporary file
_TEXTS = {"txt", "md", "rst", "tex", "html", "jsonl", "ndjson", "csv", "tsv", "parquet", "arrow"}
_MULTI_RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow")


def read_tar(
    stream: InputStream, read: Callable[[InputStream], Iterator[Record]]
) -> Iterator[Record]:
    """Yield an archive's records. Adjacent members named alike up to the first dot are a sample."""
    with open_bytes(stream) as binary, contextlib.ExitStack() as spooled:
        try:
            samples = itertools.groupby(_members(binary), lambda x: _split_name(x[0].name)[0])
            for _, members in samples:
                sample = [_spool(*member, stream.text_key, spooled) for member in members]
                for member in _text_members(sample, stream.text_key):
                    for x in [over_limit()] if _is_too_long(member) else read(member):
                        yield x._replace(member=member.name) if isinstance(x, Bad | Chat) else x
                spooled.close()
        except tarfile.TarError as error:
            problem = f"the archive is cut off or damaged ({error}). Copy or download it again."
            raise BadFileError(Bad("damaged", problem)) from None


def _is_too_long(member: InputStream | tarfile.TarInfo) -> bool:
    one_record = not member.name.lower().endswith(_MULTI_RECORD_SUFFIXES + COMPRESSED_SUFFIXES)
    return one_record and member.size > 4 * records.MAX_RECORD


def _text_members(sample: list[InputStream], text_key: str) -> list[InputStream]:
    """The members to read. If a sample has a text member, its non-text members are metadata."""
    for wanted in ({text_key.lower()}, {"txt", "text"}, {"json"}):
        if any(_split_name(member.name)[1] in wanted for member in sample):
            return [
                member
                for member in sample
                if (extension := _split_name(member.name)[1]) in wanted
                or (extension.rpartition(".")[2] in _TEXTS and wanted & {"txt", "text", "json"})
            ]
    return sample


def _split_name(name: str) -> tuple[str, str]:
    """The sample's key and the member's extension, less any compression suffix."""
    folder, _, file = name.rpartition("/")
    key, _, extension = file.partition(".")
    return f"{folder}/{key}", re.sub(r"\.(gz|zst|bz2|xz)$", "", extension.lower())


def _spool(
    member: tarfile.TarInfo, file: Any, text_key: str, spooled: contextlib.ExitStack
) -> InputStream:
    if member.size <= _MAX_IN_MEMORY:
        content = file.read()

        def reopen() -> BinaryIO:
            return io.BufferedReader(io.BytesIO(content))

        return InputStream(member.name, member.size, reopen, text_key)
    spool = spooled.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    if not _is_too_long(member):
        shutil.copyfileobj(file, spool)
        spool.flush()
    return InputStream(member.name, member.size, lambda: Path(spool.name).open("rb"), text_key)


def _members(binary: BinaryIO) -> Iterator[tuple[tarfile.TarInfo, Any]]:
    # ignore_zeros: archives joined with `cat` have end-of-archive blocks in the middle.
    with tarfile.open(fileobj=binary, mode="r|", tarinfo=_StrictHeader, ignore_zeros=True) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # tarfile keeps every header
            parts = [part for part in member.name.split("/") if part not in (".", "..")]
            if member.isfile() and not any(map(is_junk, parts)):
                yield member, tar.extractfile(member)


class _StrictHeader(tarfile.TarInfo):
    """Raises on a damaged header or a missing end block, both of which tarfile would ignore."""

    @classmethod
    def fromtarfile(cls, tar: Any) -> Any:
        try:
            member = super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            ended = getattr(tar, "ended", False)
            if kind == "EOFHeaderError" or (ended and kind == "EmptyHeaderError"):
                tar.ended = True
                raise
            raise tarfile.ReadError(f"at byte {tar.offset:,}: {error}") from None
        tar.ended = False
        return member

"""The stored format: the manifest that describes a data set, and the rows of its indexes."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from data_prep.atomic import atomic_file
from data_prep.errors import DataError

FORMAT_VERSION = 2  # it adds answers; plain text is still written as version 1
MANIFEST = "manifest.json"
CHECKSUMS = "checksums"
SOURCE_SETTINGS = "source_settings.json"  # what else a tokenizer's source said, for exports
TOKENIZER_FOLDER = "tokenizer"
SPLITS = ("train", "validation")

INDEX_ROW = np.dtype(
    [
        ("start", "<i8"),  # the document's first position in the split's token stream
        ("length", "<i8"),  # its tokens, the added ones included
        ("shard", "<i8"),  # its shard's place in the manifest's list
        ("offset", "<i8"),  # the byte of that shard at which its first token lies
        ("ordinal", "<i8"),  # its key in the shard; rises in input order across both splits
    ]
)


@dataclass(frozen=True)
class StoredFile:
    name: str  # relative to the data set's folder
    size: int
    sha256: str

    @classmethod
    def describe(cls, folder: Path, name: str) -> Self:
        with (folder / name).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        return cls(name, (folder / name).stat().st_size, digest.hexdigest())


@dataclass(frozen=True)
class Answers:
    """What a split's target flags add up to."""

    count: int
    targets: int  # the tokens that the loss is taken on, those of plain text included
    longest_text: int  # the tokens of the longest document that has no prompt


@dataclass(frozen=True)
class Split:
    documents: int
    tokens: int
    index: StoredFile  # in input order
    length_index: StoredFile  # the same documents, longest first
    shards: list[StoredFile]
    answers: Answers | None = None  # None if the shards have no flags, and every token is a target


@dataclass(frozen=True)
class TokenizerInfo:
    vocab_size: int
    prefix_ids: list[int]  # put before every document, such as BOS
    eos_id: int
    files: list[StoredFile]


@dataclass(frozen=True)
class Manifest:
    dtype: str
    tokenizer: TokenizerInfo
    splits: dict[str, Split]
    read: int
    skipped: dict[str, int]  # by reason
    made_from: dict[str, Any]  # hashes of the inputs and the tokenizer, and the options
    checksums: StoredFile | None = None  # of the blocks of `indexes_and_shards`, in that order

    def files(self) -> list[StoredFile]:
        checksums = [self.checksums] if self.checksums else []
        return [*self.tokenizer.files, *self.indexes_and_shards(), *checksums]

    def indexes_and_shards(self) -> list[StoredFile]:
        files = []
        for name in SPLITS:
            split = self.splits[name]
            files += [split.index, split.length_index, *split.shards]
        return files

    def fingerprint(self) -> str:
        """A hash of the tokens and the tokenizer, which is equal for equivalent copies."""
        files = [*self.tokenizer.files, *self.indexes_and_shards()]
        files = [x for x in files if x.name != f"{TOKENIZER_FOLDER}/{SOURCE_SETTINGS}"]
        listing = "".join(f"{file.sha256}  {file.name}\n" for file in files)
        return hashlib.sha256(listing.encode()).hexdigest()

    def save(self, folder: Path) -> None:
        fields: dict[str, Any] = {"format_version": FORMAT_VERSION, **asdict(self)}
        if self.splits["train"].answers is None:
            fields["format_version"] = 1
            for split in fields["splits"].values():
                del split["answers"]
        with atomic_file(folder / MANIFEST, folder.parent) as file:
            file.write(json.dumps(fields, indent=2).encode() + b"\n")

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        try:
            fields = json.loads(path.read_bytes())
            version = fields["format_version"]
            if version > FORMAT_VERSION:
                raise DataError(
                    f"{path} has format version {version}, newer than the {FORMAT_VERSION} that "
                    "this release reads. Upgrade decay-pretrain, or prepare the data again."
                )
            return cls(
                dtype={"uint16": "uint16", "uint32": "uint32"}[fields["dtype"]],
                tokenizer=_tokenizer_info(fields["tokenizer"]),
                splits={name: _split(fields["splits"][name]) for name in SPLITS},
                read=fields["read"],
                skipped=fields["skipped"],
                made_from=dict(fields["made_from"]),
                checksums=StoredFile(**x) if (x := fields.get("checksums")) else None,
            )
        except (FileNotFoundError, NotADirectoryError):
            problem = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
            raise DataError(
                f"{folder} is not a prepared data set: it "
                f"{problem if folder.exists() else 'does not exist'}. "
                "Make one with `pretrain prepare INPUT --out DIR`."
            ) from None
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"{path} is damaged, or was not written by `pretrain prepare` "
                f"({type(error).__name__}: {error}). Copy or prepare the data set again."
            ) from None


def _tokenizer_info(fields: dict[str, Any]) -> TokenizerInfo:
    files = [StoredFile(**file) for file in fields["files"]]
    return TokenizerInfo(fields["vocab_size"], fields["prefix_ids"], fields["eos_id"], files)


def _split(fields: dict[str, Any]) -> Split:
    shards = [StoredFile(**file) for file in fields["shards"]]
    index, length_index = StoredFile(**fields["index"]), StoredFile(**fields["length_index"])
    answers = Answers(**fields["answers"]) if "answers" in fields else None
    return Split(fields["documents"], fields["tokens"], index, length_index, shards, answers)


def token_dtype(name: str) -> np.dtype:
    """The NumPy type of stored tokens, which are little-endian on every machine."""
    return np.dtype(name).newbyteorder("<")

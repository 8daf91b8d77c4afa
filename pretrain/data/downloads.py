"""Download a corpus, a tokenizer or a model, once.

A download is never updated, so it stays at the revision that was first fetched.
"""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from tqdm import tqdm

from data_prep.atomic import atomic_file, atomic_path
from data_prep.sources import remote
from data_prep.sources.inputs import find_files
from data_prep.tokenization.loading import load_tokenizer, tokenizer_of
from data_prep.tokenization.model_files import HubFiles, explaining_hub_errors
from pretrain.config.evaluation import EvaluationConfig
from pretrain.config.task_names import HARNESS
from pretrain.errors import UserError

from .held_out import held_out_files

FORMAT_VERSION = 1
_HELD_OUT = "held-out"
_PIN = "pin.json"
_TOKENIZER_FILES = [
    "config.json",
    "tokenizer*",
    "*.model",
    "vocab.*",
    "merges.txt",
    "*_tokens*.json",
    "chat_template*",
]
_PATTERNS = {
    "tokenizer": _TOKENIZER_FILES,
    "model": [*_TOKENIZER_FILES, "generation_config.json", "model*.safetensors*"],
}


class Download(NamedTuple):
    kind: str  # corpus, held-out (a corpus's split to score), tokenizer, model or lm-eval
    name: str  # a URL, a Hugging Face name with an optional @revision, or a task
    root: Path
    for_training: bool = False  # if so, only a corpus's train split is fetched

    @property
    def shown(self) -> str:
        return remote.shown(self.name)

    @property
    def folder(self) -> Path:
        label = re.sub(r"[^\w.-]+", "-", self.shown)[-60:].strip("-.")
        key = hashlib.sha256(os.fsencode(self.name)).hexdigest()[:10]
        # A staged folder keeps whatever label it has, since data sets know their inputs by path.
        staged = self.root.glob(f"{self.kind}-*-{key}")
        return min(staged, default=self.root / f"{self.kind}-{label}-{key}")

    @property
    def files(self) -> Path:
        return self.folder / "files"

    @property
    def is_staged(self) -> bool:
        return (self.folder / _PIN).exists()

    def revision(self) -> str:
        pin = json.loads((self.folder / _PIN).read_bytes())
        if pin["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.folder} was staged by a later release; upgrade decay-pretrain")
        return pin["revision"]

    def pin(self, revision: str) -> None:
        """Mark the download as staged, at this revision."""
        pin = {"format_version": FORMAT_VERSION, "name": self.shown, "revision": revision}
        with atomic_file(self.folder / _PIN) as file:
            file.write(json.dumps(pin).encode())


def evaluation_download(option: str, url: str, root: Path) -> Download:
    """The download for one of an evaluation's files, such as `corpus` or `essays`.

    A corpus to score gets a copy of its own, since training's has the train split. Only a URL of
    a single file, which has no splits, shares a copy that is already staged.
    """
    shared, own = Download("corpus", url, root), Download(_HELD_OUT, url, root)
    if option != "corpus":
        return shared
    if shared.is_staged and not own.is_staged:
        names = [path.name.split("-", 2)[-1] for path in shared.files.glob("*")]
        if names == [_file_name(shared.shown)]:
            return shared
    return own


def staged_tasks(settings: EvaluationConfig, root: Path) -> dict[str, Path]:
    """The folders of the lm-eval tasks that `pretrain fetch` has staged, by task."""
    found = (Download(HARNESS, name, root) for name in settings.harness_tasks())
    return {x.name: x.files for x in found if x.is_staged}


def fetch(download: Download) -> None:
    """Download it unless it is staged. An interrupted corpus goes on at the files that it lacks."""
    if download.is_staged:
        return
    target = download.files
    target.mkdir(parents=True, exist_ok=True)
    get = _fetch_from_hub if download.kind in _PATTERNS else _fetch_corpus
    download.pin(get(download, target))


def _fetch_corpus(download: Download, target: Path) -> str:
    files, wanted = find_files([download.name], for_training=download.for_training), set()
    files = held_out_files(files) if download.kind == _HELD_OUT else files
    for number, file in enumerate(tqdm(files, "fetch", unit="file", disable=None)):
        version = hashlib.sha256(f"{file.size} {file.version}".encode()).hexdigest()[:8]
        copy = target / f"{number:08d}-{version}-{_file_name(file.name)}"
        wanted.add(copy)
        if not copy.exists():
            with atomic_path(copy) as draft:
                remote.download(file.location, file.size, draft)
    for stale in set(target.iterdir()) - wanted:
        stale.unlink()
    listing = hashlib.sha256(ascii(sorted(path.name for path in wanted)).encode()).hexdigest()
    size = sum(path.stat().st_size for path in wanted)
    return f"{len(files):,} files, {size:,} bytes, listing {listing[:12]}"


def _file_name(url: str) -> str:
    return PurePosixPath(unquote(url)).name[-100:]


def _fetch_from_hub(download: Download, target: Path) -> str:
    from huggingface_hub import snapshot_download

    name, _, revision = download.name.partition("@")
    patterns = _PATTERNS[download.kind]
    with explaining_hub_errors(name):
        snapshot = Path(snapshot_download(name, revision=revision or None, allow_patterns=patterns))
    # If the Hub fails, the snapshot is whatever part of it the cache has.
    files = HubFiles(name, snapshot.name)
    files.fetch_settings()
    tokenizer_of(files)
    if download.kind == "model":
        files.fetch_weights()
    for file in filter(Path.is_file, snapshot.iterdir()):
        if any(file.match(pattern) for pattern in patterns):  # the cache may hold more
            shutil.copyfile(file, target / file.name)
    load_tokenizer(str(target))
    return snapshot.name

"""The files of a Hugging Face model or tokenizer, in a folder or on the Hub."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_prep.errors import DataError, TransientError, failed_write

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
_LARGEST_SETTINGS = 1 << 24
_USUAL_FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class ModelFiles:
    """The files of a model or a tokenizer in a local folder."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.revision: str | None = None

    def file(self, name: str) -> Path | None:
        """The file's local path, or None if the model has no such file."""
        path = Path(self.name, name)
        return path if path.is_file() else None

    def fetch_settings(self) -> None:
        """Download the small files now, since libraries take a failed download for no file."""
        for name in (*_USUAL_FILES, "special_tokens_map.json", "chat_template.jinja"):
            self.file(name)

    def fetch_weights(self) -> None:
        """Download the safetensors now, for the same reason."""
        if not self.file(SINGLE_FILE):
            shards = (self.settings(INDEX) or {}).get("weight_map")
            for name in sorted({*map(str, shards.values())} if isinstance(shards, dict) else ()):
                self.file(name)

    def settings(self, name: str) -> dict[str, Any] | None:
        path = self.file(name)
        if path is None:
            return None
        try:
            if path.stat().st_size > _LARGEST_SETTINGS:
                raise ValueError("it is over 16 MiB")
            content = json.loads(path.read_bytes())
            if not isinstance(content, dict):
                raise ValueError("it holds no JSON object")
        except (OSError, ValueError, RecursionError) as error:
            raise DataError(f"cannot read {path}: {error}; mend it, or fetch it again") from None
        return content


class HubFiles(ModelFiles):
    """A Hub model's files. Each is fetched when asked for, from the commit that gave the first."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision, self._is_pinned = name, revision, False

    def file(self, name: str) -> Path | None:
        from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        with explaining_hub_errors(self.name, name):
            if self._is_pinned and self._cached(name) is _CACHED_NO_EXIST:
                return None
            try:
                path = Path(hf_hub_download(self.name, name, revision=self.revision))
            except EntryNotFoundError as error:  # also for a Hub that is busy or out of reach
                is_absent = _status(error) == 404 or self._cached(name) is _CACHED_NO_EXIST
                if is_absent or self._is_absent_offline(name):
                    return None
                raise
        if not self._is_pinned:
            self.revision, self._is_pinned = path.parent.name, True
        return path

    def _cached(self, name: str) -> object:
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.name, name, revision=self.revision)

    def _is_absent_offline(self, name: str) -> bool:
        """Whether to take an uncached file for absent: offline, and the model is cached."""
        from huggingface_hub import constants

        has_model = any(isinstance(self._cached(x), str) for x in _USUAL_FILES)
        is_absent = constants.HF_HUB_OFFLINE and has_model
        if is_absent and name in _USUAL_FILES:
            print(
                f"warning: HF_HUB_OFFLINE is set and the cache has no {name} of {self.name}, so "
                "it is taken to have none.",
                file=sys.stderr,
            )
        return is_absent


@contextlib.contextmanager
def explaining_hub_errors(repository: str, file: str | None = None) -> Iterator[None]:
    from huggingface_hub import constants, errors

    action = f"fetch {file} of {repository}" if file else f"fetch {repository}"
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # from the Hub, the network or the disk
        status, kind = _status(error), DataError
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        if isinstance(error, errors.GatedRepoError):
            page = f"{constants.ENDPOINT}/{repository}"
            problem = f"it is gated. Ask for access at {page}, and {_LOG_IN}"
        elif isinstance(error, errors.RevisionNotFoundError):
            problem = "it has no such revision. Check what follows the @"
        elif status in (401, 403, 404):
            problem = (
                f"the Hub answers {status}, so it is private or does not exist. Check the name "
                f"or the folder's path; if it is private, {_LOG_IN}"
            )
        elif isinstance(error, errors.HFValidationError):
            problem = "that is neither a folder nor a Hugging Face name. Check it"
        elif status:
            busy = status in (408, 429) or status >= 500
            kind = TransientError if busy else DataError
            problem = f"the Hub answers {status}. " + ("Run again later" if busy else cause)
        elif constants.HF_HUB_OFFLINE:
            problem = "HF_HUB_OFFLINE is set, and the cache lacks it. Fetch it on a machine online"
        elif isinstance(error, OSError) and error.errno:
            raise DataError(failed_write(error, action, "set HF_HOME")) from None
        else:
            kind = TransientError
            problem = (
                f"the Hub is out of reach ({cause}). Run again, or set HF_HUB_OFFLINE=1 to use "
                "what the cache has"
            )
        raise kind(f"cannot {action}: {problem}.") from None


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error, which huggingface_hub often wraps in another."""
    responses = (getattr(x, "response", None) for x in (error, error.__cause__))
    return next((x.status_code for x in responses if x is not None), None)

"""Which code is running."""

import contextlib
import json
import re
import subprocess
from pathlib import Path

from pretrain.version import __version__


def code_version(root: Path = Path(__file__).parents[2]) -> dict[str, str]:
    """The package's `version`; in a checkout also its `commit`, and whether it is `dirty`."""
    if (frozen := root / "code_version.json").exists():  # a queued job's copy has no .git
        return json.loads(frozen.read_bytes())
    version = {"version": __version__}
    # Only our own checkout counts, not one that our environment happens to lie in.
    if (root / ".git").exists():
        # Compute nodes may have no git, and a status can be slow on a shared file system.
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            status = subprocess.check_output(
                ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"],
                cwd=root,
                stderr=subprocess.DEVNULL,
                timeout=5,
            )
            if commit := re.search(rb"^# branch\.oid (\w+)$", status, re.MULTILINE):
                dirty = any(not line.startswith(b"#") for line in status.splitlines())
                version.update(commit=commit[1].decode(), dirty=str(dirty))
    return version

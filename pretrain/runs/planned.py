"""What a submitted run's checkpoints will be like, so that another can be queued behind it."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from data_prep.atomic import atomic_file
from pretrain.checkpoint.upgrading import upgraded_model
from pretrain.config import Config
from pretrain.errors import UserError
from pretrain.model.architecture import Architecture

from .folder import JOB_FILES

_FILE = Path(JOB_FILES, "planned.json")


@dataclasses.dataclass(frozen=True)
class Planned:
    """A submitted run's model, which stands in for a `Checkpoint` in `init_from`'s checks."""

    path: Path  # of the run
    settings: dict[str, Any]  # a `Config.record()`
    architecture: Architecture  # its vocabulary may not be known yet
    first_seq_len: int | None
    gates: dict[str, tuple[int, ...]]  # as `gate_shapes` gives them
    tokenizer: str  # as `--tokenizer`
    format_version: Literal[1] = 1
    has_optimizer_state = True

    @property
    def config(self) -> Config:
        return Config.model_validate(self.settings)

    def names(self) -> list[str]:
        return list(self.gates)

    def has(self, name: str) -> bool:
        return name in self.gates

    def shape(self, name: str) -> tuple[int, ...]:
        return self.gates[name]

    def save(self) -> None:
        with atomic_file(self.path / _FILE) as file:
            file.write(TypeAdapter(Planned).dump_json(self, indent=1))


_EXPECTED: ContextVar[tuple[Planned, ...]] = ContextVar("expected", default=())


@contextlib.contextmanager
def expecting(runs: Iterable[Planned]) -> Iterator[None]:
    """Count these runs as submitted, so that a sweep can check all before it writes any."""
    token = _EXPECTED.set(tuple(runs))
    try:
        yield
    finally:
        _EXPECTED.reset(token)


def read_planned(run_dir: Path) -> Planned | None:
    if expected := next((x for x in _EXPECTED.get() if x.path == run_dir), None):
        return expected
    if not (path := run_dir / _FILE).exists():
        return None
    try:
        planned = TypeAdapter(Planned).validate_python(
            upgraded_model(json.loads(path.read_bytes()))
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            f"{path} is damaged, or of a later release; submit that run again"
        ) from None
    return dataclasses.replace(planned, path=run_dir)

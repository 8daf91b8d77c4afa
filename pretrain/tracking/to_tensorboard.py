"""Write a run's metrics as TensorBoard's event files, in the run's folder."""

import contextlib
import importlib.util
import itertools
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, ValidationError

from data_prep.atomic import atomic_file, fsync
from pretrain.errors import UserError
from pretrain.runs.folder import RunRecord
from pretrain.runs.lock import locked_in_turn

from .destination import COSTS, SCORES, Copy, Destination, Point

_FOLDER, _STATE = "tensorboard", "progress.json"
# TensorBoard's Python loader follows only the file whose name sorts last.
_SCORES, _METRICS = "events.out.tfevents.0.scores", "events.out.tfevents.1.metrics"


class _State(BaseModel):
    size: int = 0  # of the metrics' file; more than that is left from a write that was cut short
    marks: dict[str, str] = {}
    last_steps: dict[str, int] = {}
    scores: list[Point] = []


class TensorBoard(Destination):
    name = "TensorBoard"

    def __init__(self, run_dir: Path) -> None:
        if not importlib.util.find_spec("tensorboard"):
            advice = "pip install 'decay-pretrain[tensorboard]'"
            raise UserError(f"tracking.tensorboard: TensorBoard is not installed; {advice}")
        self.run_dir, self.place = run_dir, str(run_dir / _FOLDER)

    @contextlib.contextmanager
    def open(self, record: RunRecord, retired: dict[str, str | None]) -> Iterator[Copy]:
        self._folder = Path(self.place, record.key[:8])
        self._folder.mkdir(parents=True, exist_ok=True)
        rewound = {key[:8]: self.run_dir / name for key, name in retired.items() if name}
        with locked_in_turn(Path(self.place, ".lock")):
            for old in {x.parent for x in Path(self.place).glob(f"*/{_STATE}")} - {self._folder}:
                if (aside := rewound.get(old.name)) and aside.exists():
                    with contextlib.suppress(FileExistsError):  # `sync` has filled that folder
                        shutil.copytree(old, aside / _FOLDER / old.name)
                shutil.rmtree(old)
            self._save(state := self._load())
        yield Copy(self._folder.name, state.marks, state.last_steps)

    def write(self, points: Sequence[Point], marks: dict[str, str]) -> None:
        with locked_in_turn(Path(self.place, ".lock")):  # `sync` may write beside the mirror
            if (state := self._load()).size < self._size:
                raise ValueError("its files have been removed or damaged")
            scores = [x for x in points if x.name.startswith((SCORES, COSTS))]
            new = [x for x in points if x.step > state.last_steps.get(x.name, -1)]
            if scores:
                # TensorBoard drops a curve's later steps when an earlier one arrives.
                latest = {(x.step, x.name): x for x in (*state.scores, *scores)}
                state.scores = [latest[key] for key in sorted(latest)]
                for old in self._folder.glob(f"{_SCORES}.*"):
                    old.unlink()
                with (self._folder / f"{_SCORES}.{time.time_ns()}").open("wb") as file:
                    _append_events(file, state.scores)
            else:
                with (self._folder / _METRICS).open("ab") as file:
                    file.truncate(file.seek(state.size))
                    _append_events(file, new)
                    state.size = file.tell()
                state.last_steps |= {x.name: x.step for x in new}
            fsync(Path(file.name))
            state.marks |= marks
            self._save(state)

    def _load(self) -> _State:
        """Read the saved state. If it or the metrics' file is damaged, start again."""
        with contextlib.suppress(FileNotFoundError, ValidationError):
            state = _State.model_validate_json((self._folder / _STATE).read_bytes())
            if not state.size or (self._folder / _METRICS).stat().st_size >= state.size:
                return state
        return _State()

    def _save(self, state: _State) -> None:
        with atomic_file(self._folder / _STATE) as file:
            file.write(state.model_dump_json().encode())
        self._size = state.size


def _append_events(file: BinaryIO, points: Iterable[Point]) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    writer = RecordWriter(file)
    if not file.tell():
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
    for (unix_time, step), group in itertools.groupby(points, lambda x: (x.unix_time, x.step)):
        summary = {"value": [{"tag": x.name, "simple_value": x.value} for x in group]}
        writer.write(Event(wall_time=unix_time, step=step, summary=summary).SerializeToString())
